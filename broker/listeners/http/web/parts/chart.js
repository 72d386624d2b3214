// Live line charts of the samples taken while the page is open.

import { h, svg, update } from "../dom.js";
import { clock, compact, count, duration, rate, rateOf } from "../format.js";
import { card } from "./widgets.js";

const MINUTE_MS = 60_000;
const SPAN_MS_MAX = 10 * MINUTE_MS;
const GAP_MS = 15_000; // No line is drawn across a longer silence.
const SIZE = 1000; // The drawing's own width and height. CSS stretches it.

/** The lowest round number at or above `value` whose half is round too. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(2, value)));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= Math.max(2, value));
}

class Chart {
  #samples = [];
  #pointer = null; // How far across the plot the pointer is, from 0 to 1.

  constructor(title, labels, show) {
    Object.assign(this, { title, labels, show });
    this.legend = h("ul.legend");
    this.plot = h("div.plot");
    this.element = card(title, this.plot, this.legend);
    this.plot.onpointermove = (event) => {
      const box = this.plot.querySelector("svg")?.getBoundingClientRect();
      this.#point(box ? (event.clientX - box.left) / box.width : null);
    };
    this.plot.onpointerleave = () => this.#point(null);
  }

  /** A value that is null is unknown, and leaves a gap. */
  add(values) {
    const now = Date.now();
    this.#samples = this.#samples.filter(({ time }) => time > now - SPAN_MS_MAX);
    this.#samples.push({ time: now, values });
    this.#draw();
  }

  #point(pointer) {
    this.#pointer = pointer;
    if (this.#samples.length) this.#draw();
  }

  #draw() {
    const samples = this.#samples;
    const end = samples.at(-1).time;
    const spanMs = Math.max(1, Math.ceil((end - samples[0].time) / MINUTE_MS)) * MINUTE_MS;
    const top = ceiling(Math.max(...samples.flatMap(({ values }) => values)));
    const x = ({ time }) => Math.round(SIZE * (1 - (end - time) / spanMs));
    const y = (value) => Math.round(SIZE * (1 - value / top));
    const pointed = this.#pointer !== null && samples.find((s) => x(s) >= this.#pointer * SIZE);
    const { values } = pointed || samples.at(-1);

    const series = (_, index) =>
      this.#stretches(index).map((stretch) => {
        const line = `M${stretch.map((s) => `${x(s)} ${y(s.values[index])}`).join("L")}h0`;
        const area = `${line}V${SIZE}H${x(stretch[0])}Z`;
        return svg(
          `g.series-${index}`,
          index === 0 && svg("path.area", { d: area }),
          svg("path.line", { d: line }),
        );
      });
    const entry = (label, index) =>
      h(`li.series-${index}`, label, h("b", this.show(values[index])));
    const frame = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img" };
    const ticks = (...labels) => labels.map((label) => h("span", label));
    update(this.legend, this.labels.map(entry));
    update(
      this.plot,
      h("div.y-axis", ticks(compact(top), compact(top / 2), "0")),
      svg(
        "svg",
        { ...frame, "aria-label": `${this.title}, over the last ${duration(spanMs)}` },
        svg("path.grid", { d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` }),
        this.labels.map(series).reverse(),
        pointed && svg("path.cursor", { d: `M${x(pointed)} 0V${SIZE}` }),
      ),
      h("div.x-axis", ticks(`${duration(spanMs)} ago`, pointed ? clock(pointed.time) : "", "now")),
    );
  }

  /** The unbroken runs of one series. */
  #stretches(index) {
    const stretches = [];
    let previous;
    for (const sample of this.#samples) {
      const known = typeof sample.values[index] === "number";
      if (known && !(sample.time - previous?.time < GAP_MS)) stretches.push([]);
      if (known) stretches.at(-1).push(sample);
      previous = known ? sample : undefined;
    }
    return stretches;
  }
}

/** The pair of charts that the overview and each queue show. */
export function trafficCharts() {
  const rates = new Chart("Rates", ["In", "Out", "Acked"], rate);
  const depth = new Chart("Depth", ["Ready", "Unacked", "Delayed"], count);
  return {
    element: h("div.columns", rates.element, depth.element),
    add(source, totals) {
      const known = source && typeof totals.messages_ready === "number";
      rates.add(
        ["publish", "deliver_get", "ack"].map((key) => (known ? rateOf(source, key) : null)),
      );
      depth.add(
        ["ready", "unacknowledged", "delayed"].map((key) => totals[`messages_${key}`] ?? null),
      );
    },
  };
}
