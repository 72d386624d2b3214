// One stay on one page: keeps its figures fresh until the reader leaves.

import { ApiError } from "./api.js";

const INTERVAL_MS = 1000;

export class Visit {
  #watchers = [];
  hasEnded = false;

  /**
   * `onProblem` gets the error that keeps the page stale, or undefined once none does. `login` is
   * the node's latest word on the user and on itself: { name, tags, vhosts, node, stale }.
   */
  constructor(onProblem, login) {
    Object.assign(this, { onProblem, login });
  }

  /**
   * Calls `draw(await load())` now and then every second. Returns a function to do so at once.
   * An answer that takes over `lateMs` is a problem until it comes.
   */
  watch(load, draw, { lateMs } = {}) {
    const watcher = { round: 0 };
    const report = (error) => {
      watcher.error = error;
      this.onProblem(this.#watchers.find((each) => each.error)?.error);
    };
    watcher.run = async () => {
      if (this.hasEnded) return;
      clearTimeout(watcher.timer);
      const round = ++watcher.round;
      const startedAt = performance.now();
      // An answer to an older search, or for a page that was left, is dropped.
      const isCurrent = () => round === watcher.round && !this.hasEnded;
      const onLate = () =>
        isCurrent() && report(watcher.error ?? new ApiError("late", "Waiting for this node…"));
      const lateness = lateMs && setTimeout(onLate, lateMs);
      let error;
      try {
        const data = await load();
        if (isCurrent()) draw(data);
      } catch (caught) {
        error = caught;
      }
      clearTimeout(lateness);
      if (!isCurrent()) return;
      report(error);
      // A node that is slow to answer is asked less often, and a hidden tab does not ask at all.
      const tookMs = performance.now() - startedAt;
      const restMs = error ? INTERVAL_MS : Math.max(INTERVAL_MS - tookMs, 3 * tookMs);
      if (document.hidden) return;
      watcher.timer = setTimeout(watcher.run, Math.min(5 * INTERVAL_MS, restMs));
    };
    this.#watchers.push(watcher);
    watcher.run();
    return watcher.run;
  }

  refresh = () => this.#watchers.forEach((watcher) => watcher.run());

  end() {
    this.hasEnded = true;
  }
}
