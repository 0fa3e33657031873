// What is known of each entry in each format, and the queue that fills cells in. It outlives the
// catalogue page, so that filling goes on while the user reads a report.

import { cancelReport, follow, isUnfinished, listReports, submit } from "./api.js";
import { guarded, toast } from "./dom.js";
import { rank } from "./vocabulary.js";

const PAGE_SIZE = 200;
// Few enough that one browser does not fill the service's queue.
const JOBS_AT_ONCE = 3;

export const changes = new EventTarget();
const keyOf = (approximation, dtype) => `${approximation} ${dtype}`;
let finished = new Map(); // key to {id, result, verdict}
const pending = new Map(); // key to {status, progress, id, error}
const waiting = [];
let running = 0;

export const cellAt = (approximation, dtype) =>
  pending.get(keyOf(approximation, dtype)) ?? finished.get(keyOf(approximation, dtype));

export const jobsLeft = () => waiting.length + running;

const announce = () => changes.dispatchEvent(new Event("change"));

/** A report's cells. Where it tried several lengths, the worst speaks for the cell. */
function cellsOf(report) {
  const cells = new Map();
  report.results.forEach(({ approximation, dtype, verdict }, result) => {
    const key = keyOf(approximation, dtype);
    const cell = { id: report.id, result, verdict };
    if (!cells.has(key) || rank(cell) < rank(cells.get(key))) cells.set(key, cell);
  });
  return cells;
}

/** Only reports of entries as catalogued count: a narrowed range must not mark a cell safe. */
export async function loadCells() {
  const reports = [];
  for (
    let page;
    !page || (page.items.length && reports.length < page.total);
    reports.push(...page.items)
  ) {
    page = await listReports({
      as_catalogued: true,
      status: "done",
      limit: PAGE_SIZE,
      offset: reports.length,
    });
  }
  const oldestFirst = reports.filter((report) => report.as_catalogued).reverse();
  finished = new Map(oldestFirst.flatMap((report) => [...cellsOf(report)]));
}

export function enqueue(cells) {
  for (const { approximation, dtype } of cells) {
    pending.set(keyOf(approximation, dtype), { status: "queued" });
    waiting.push({ approximation, dtype });
  }
  startJobs();
}

function dropWaiting() {
  for (const { approximation, dtype } of waiting.splice(0))
    pending.delete(keyOf(approximation, dtype));
}

export function stop() {
  dropWaiting();
  // Each job cancels itself at its next poll, by which time it has an id.
  for (const state of pending.values()) state.isStopped = true;
  announce();
}

function startJobs() {
  while (running < JOBS_AT_ONCE && waiting.length) {
    running += 1;
    run(waiting.shift()).then(() => {
      running -= 1;
      startJobs();
    });
  }
  announce();
}

async function run(request) {
  const key = keyOf(request.approximation, request.dtype);
  const state = pending.get(key);
  const onUpdate = ({ id, status, progress }) => {
    if (state.isStopped) guarded(cancelReport)(id);
    Object.assign(state, { id, status, progress, isStopped: false });
    announce();
  };
  try {
    const report = await follow(await submit(request), onUpdate);
    for (const cell of cellsOf(report)) finished.set(...cell);
    if (report.status === "failed") pending.set(key, { status: "failed", error: report.error });
    else pending.delete(key);
  } catch (error) {
    pending.set(key, { status: "failed", error: error.message });
    toast(`${key}: ${error.message}`);
    // Anything but a fault of this one request would fail the rest as well.
    if (error.status !== 422) dropWaiting();
  }
}

export const isEmpty = (cell) => !cell || !(cell.verdict || isUnfinished(cell));
