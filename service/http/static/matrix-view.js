// Entries by format, as a table of cells to read or to run, and the bar that stops them.

import { isUnfinished, NO_ANSWER } from "./api.js";
import { button, fill, h, table, toggles } from "./dom.js";
import {
  canRun,
  cellOf,
  cudaBackend,
  enqueue,
  isLong,
  isSilent,
  jobsLeft,
  showCuda,
  showsCuda,
  stateOf,
  stop,
} from "./matrix-cells.js";
import { compactCount, count, percent } from "./numbers.js";
import { outcome } from "./outcome.js";
import { entryCode, entryLink, FLOAT_FORMATS, INTEGER_FORMATS, reportLink } from "./vocabulary.js";

function cellContent(cell, state) {
  if (state.verdict)
    return h("a", { href: reportLink(state.id, state.index) }, outcome(state, { isBrief: true }));
  if (!canRun(state)) {
    const text = state.status === "running" ? percent(state.progress) : "queued";
    return h(
      "a.working",
      { href: state.id && reportLink(state.id) },
      isSilent() ? "no answer" : text,
    );
  }
  const attributes = {
    type: "button",
    class: isLong(cell) ? "long" : null,
    title: `Runs about ${count(cell.work)} inputs`,
    "aria-label": `Run ${cell.approximation} in ${cell.dtype}, ${compactCount(cell.work)} inputs`,
    onclick: () => enqueue([cell]),
  };
  const size = `${isLong(cell) ? "◷" : "▸"} ${compactCount(cell.work)}`;
  return h("button.run", attributes, state.status === "failed" ? "failed, retry" : size);
}

function cellView(entry, dtype) {
  if (!(dtype in entry.work)) return { element: h("td.absent", { title: "Does not apply" }, "–") };
  const element = h("td", { class: entry.used_for?.includes(dtype) ? "used" : null });
  const failure = h("span.failure");
  let shown;
  // An unchanged cell is left alone, so that a click or the focus on it is not lost.
  const refresh = () => {
    const cell = cellOf(entry, dtype);
    const state = stateOf(cell);
    const now = JSON.stringify([cell, state, isUnfinished(state) && isSilent()]);
    if (now === shown) return;
    shown = now;
    fill(element, cellContent(cell, state));
    fill(failure, state.status === "failed" && `${dtype} failed: ${state.error}`);
  };
  return { element, failure, refresh };
}

/** A table for floats and one for integers, of the entries that apply to any of `formats`. */
export function matrixView(entries, formats, { hasNames = true } = {}) {
  const views = [];
  const matrix = (kind) => {
    const applies = (entry, dtype) => formats.includes(dtype) && dtype in entry.work;
    const columns = kind.filter((dtype) => entries.some((entry) => applies(entry, dtype)));
    const listed = entries.filter((entry) => columns.some((dtype) => applies(entry, dtype)));
    const row = (entry) => {
      const own = columns.map((dtype) => cellView(entry, dtype));
      views.push(...own);
      const name = hasNames
        ? [
            h("a", { href: entryLink(entry.id) }, entryCode(entry.id)),
            h("span.description", entry.description),
          ]
        : "As catalogued";
      const heading = h(
        "th",
        { scope: "row" },
        name,
        own.map((view) => view.failure),
      );
      return h(
        "tr",
        heading,
        own.map((view) => view.element),
      );
    };
    const rows = [...Map.groupBy(listed, (entry) => entry.project)].flatMap(([project, own]) => [
      hasNames &&
        h("tr.group", h("th", { colspan: columns.length + 1 }, h("span", project || "Other"))),
      ...own.map(row),
    ]);
    const headings = [hasNames ? "Entry" : "Format", ...columns];
    return listed.length > 0 && h("div.card.flush", table("matrix", headings, rows));
  };
  const elements = [FLOAT_FORMATS, INTEGER_FORMATS].map(matrix);
  return { elements, refresh: () => views.forEach((view) => view.refresh?.()) };
}

/** Chooses whose `exp`, `tanh` and the like the cells are judged with. */
export function functionsSwitch() {
  const labels = ["Ideal functions", cudaBackend() === "gpu" ? "CUDA's" : "CUDA's, simulated"];
  return h(
    "div.segmented",
    { role: "group", "aria-label": "Library functions" },
    toggles(labels, (index) => showCuda(index === 1), Number(showsCuda())),
  );
}

/** It stays at the foot of the window, in reach from any cell. */
export function stopBar() {
  const status = h("span", { role: "status" });
  const element = h("div.card.actions.stop-bar", status, button("Stop", stop));
  const refresh = () => {
    element.hidden = !jobsLeft();
    status.textContent = isSilent() ? NO_ANSWER : `${count(jobsLeft())} left to run`;
  };
  return { element, refresh };
}
