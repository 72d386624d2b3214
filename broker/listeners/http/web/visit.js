// One stay on one page: keeps its figures fresh until the reader leaves.

const INTERVAL_MS = 1000;

export class Visit {
  #watchers = [];
  #ended = false;

  /** `onProblem` gets the error that keeps the page stale, or undefined once none does. */
  constructor(onProblem) {
    this.onProblem = onProblem;
  }

  /** Calls `draw(await load())` now and then every second. Returns a function to do so at once. */
  watch(load, draw) {
    const watcher = { round: 0 };
    watcher.run = async () => {
      if (this.#ended) return;
      clearTimeout(watcher.timer);
      const round = ++watcher.round;
      const startedAt = performance.now();
      // An answer to an older search, or for a page that was left, is dropped.
      const isCurrent = () => round === watcher.round && !this.#ended;
      let error;
      try {
        const data = await load();
        if (isCurrent()) draw(data);
      } catch (caught) {
        error = caught;
      }
      if (!isCurrent()) return;
      watcher.error = error;
      this.onProblem(this.#watchers.find((each) => each.error)?.error);
      // A node that is slow to answer is asked less often, and a hidden tab does not ask at all.
      const tookMs = performance.now() - startedAt;
      const waitMs = Math.min(5 * INTERVAL_MS, Math.max(INTERVAL_MS - tookMs, 3 * tookMs));
      if (!document.hidden) watcher.timer = setTimeout(watcher.run, waitMs);
    };
    this.#watchers.push(watcher);
    watcher.run();
    return watcher.run;
  }

  refresh = () => this.#watchers.forEach((watcher) => watcher.run());

  end() {
    this.#ended = true;
  }
}
