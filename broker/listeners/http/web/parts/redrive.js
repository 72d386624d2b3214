// Sending a queue's dead letters back, a step at a time.

import { path, post } from "../api.js";
import { h, update } from "../dom.js";
import { count, plural } from "../format.js";
import { filterFields } from "./discard.js";
import * as fields from "./fields.js";
import { openForm } from "./forms.js";

export function openRedrive(visit, { vhost, queue }) {
  const progress = h("div.field.wide", { role: "status", hidden: true });
  let isStopped;
  openForm(visit, {
    title: "Redrive",
    about: "Each dead letter goes back to the queue that it died in. Other messages stay here.",
    fields: {
      wanted: fields.integer("How many", { min: 1, required: false, placeholder: "all" }),
      filter: filterFields(),
      progress: { element: progress, read() {} },
    },
    stop: () => (isStopped = true),
    async submit({ wanted, filter }) {
      isStopped = false;
      let [moved, skipped, cursor] = [0, 0, undefined];
      const draw = (bar) =>
        update(progress, h("progress", bar), h("small", `${count(moved)} sent back`));
      progress.hidden = false;
      draw({});
      // It stops, if told to or if its page is left, after the step that is under way.
      while (cursor !== null && moved !== wanted && !isStopped && progress.isConnected) {
        const body = { ...filter, count: wanted && wanted - moved, cursor };
        const step = await post(path`queues/${vhost}/${queue}/redrive`, body).catch((error) => {
          update(progress, h("small", `Stopped after at least ${plural(moved, "message")}.`));
          throw error;
        });
        [moved, skipped, cursor] = [moved + step.moved, skipped + step.skipped, step.cursor];
        draw({ value: moved, max: Math.min(wanted ?? Infinity, moved + step.remaining) });
      }
      const left = skipped ? ` ${count(skipped)} had no queue to go back to.` : "";
      const stopped = cursor !== null && moved !== wanted ? "Stopped. " : "";
      return `${stopped}Sent back ${plural(moved, "message")}.${left}`;
    },
  });
}
