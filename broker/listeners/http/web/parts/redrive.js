// Sending a queue's dead letters back, a step at a time.

import { path, post } from "../api.js";
import { h, update } from "../dom.js";
import { count, plural } from "../format.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";

export function openRedrive(visit, { vhost, queue }) {
  const progress = h("div.field.wide", { role: "status", hidden: true });
  openForm(visit, {
    title: "Redrive",
    about: "Each dead letter goes back to the queue that it died in. Other messages stay here.",
    fields: {
      wanted: fields.integer("How many", { min: 1, required: false, placeholder: "all" }),
      progress: { element: progress, read() {} },
    },
    async submit({ wanted }) {
      let [moved, skipped, cursor] = [0, 0, undefined];
      const draw = (bar) =>
        update(progress, h("progress", bar), h("small", `${count(moved)} sent back`));
      progress.hidden = false;
      draw({});
      // Closing the dialog stops it after the step that is under way.
      while (cursor !== null && moved !== wanted && progress.isConnected) {
        const body = { count: wanted && wanted - moved, cursor };
        const step = await post(path`queues/${vhost}/${queue}/redrive`, body).catch((error) => {
          update(progress, h("small", `Stopped after ${plural(moved, "message")}.`));
          throw error;
        });
        [moved, skipped, cursor] = [moved + step.moved, skipped + step.skipped, step.cursor];
        draw({ value: moved, max: Math.min(wanted ?? Infinity, moved + step.remaining) });
      }
      const left = skipped ? ` ${count(skipped)} had no queue to go back to.` : "";
      return `Sent back ${plural(moved, "message")}.${left}`;
    },
  });
}
