// What is known of each entry in each format, and the queue that fills cells in. Cells come from
// the service's list alone. The queue outlives the page and a reload, so that filling goes on.

import {
  answered,
  getCapabilities,
  isSilence,
  isUnfinished,
  listAllReports,
  pause,
  submit,
} from "./api.js";
import { cancelJobs } from "./cancelling.js";
import { guarded } from "./dom.js";
import { combined } from "./outcome.js";

const FILL_KEY = "ulpgate.fill";
// Samples and 16-bit sweeps lie below this many inputs, and 2^32 sweeps above.
const LONG_SWEEP = 2 ** 27;
// Of long jobs, and of quick ones: few enough that one browser does not fill the service's queue.
const JOBS_AT_ONCE = 3;
const POLL_MS = 500;

export const changes = new EventTarget();
/** Cells that are not yet sent, cells that this tab sent, with their jobs' ids, and the switch. */
const queue = JSON.parse(sessionStorage.getItem(FILL_KEY)) ?? { waiting: [], sent: [] };
const refusals = new Map();
let states = new Map();
let liveIds = [];
let isAnswering = true;
let hasGpu = false;
let polling = null;
let sending = null;

/** The GPU and the simulator run the same kernels, so either fills a cell of CUDA's functions. */
const isCuda = (backend) => backend === "gpu" || backend === "simulator";
const keyOf = ({ approximation, dtype, backend }) => `${approximation} ${dtype} ${isCuda(backend)}`;
export const showsCuda = () => Boolean(queue.showsCuda);
export const cudaBackend = () => (hasGpu ? "gpu" : "simulator");

export function showCuda(isWanted) {
  queue.showsCuda = isWanted;
  announce();
}

export const cellOf = (entry, dtype) => ({
  approximation: entry.id,
  dtype,
  backend: showsCuda() ? cudaBackend() : "cpu",
  work: entry.work[dtype],
});

export const isLong = (cell) => cell.work > LONG_SWEEP;
export const isSilent = () => !isAnswering;
export const jobsLeft = () => queue.waiting.length + liveIds.length;

/** A cell's job: `status`, and by that `id`, `progress`, `error` or a result's outcome. */
export function stateOf(cell) {
  const key = keyOf(cell);
  if (queue.waiting.some((other) => keyOf(other) === key)) return { status: "queued" };
  return states.get(key) ?? {};
}

export const canRun = (state) => !state.verdict && !isUnfinished(state);

function announce() {
  sessionStorage.setItem(FILL_KEY, JSON.stringify(queue));
  changes.dispatchEvent(new Event("change"));
}

/** A report's cells. Where it tried several lengths, the worst speaks for the cell. */
function cellsOf({ id, status, progress, error, results }) {
  const numbered = results.map((result, index) => ({ ...result, index }));
  return [...Map.groupBy(numbered, keyOf)].map(([key, own]) => [
    key,
    { ...combined(own), id, status, progress, error },
  ]);
}

/** Only reports of an entry as it is now, on this engine, count: no other may mark a cell safe. */
async function readCells() {
  const oldestFirst = (await listAllReports({ current: true })).reverse();
  const having = (...statuses) => oldestFirst.filter(({ status }) => statuses.includes(status));
  const live = having("queued", "running");
  // Later ones replace earlier ones, so a verdict outranks a job, and a job a failure.
  states = new Map([
    ...having("failed", "cancelled").flatMap(cellsOf),
    ...refusals,
    ...[...live, ...having("done")].flatMap(cellsOf),
  ]);
  liveIds = live.map(({ id }) => id);
  queue.sent = queue.sent.filter(({ id }) => liveIds.includes(id));
}

async function send(cell) {
  try {
    const { work, ...request } = cell;
    const { id } = await submit("evaluate", request);
    queue.sent.push({ ...cell, id });
    states.set(keyOf(cell), { id, status: "queued" });
  } catch (error) {
    if (error.status === 429) return; // it waits for room in the service's queue
    if (isSilence(error) || error.status === 401) throw error;
    refusals.set(keyOf(cell), { status: "failed", error: error.message });
  }
  queue.waiting = queue.waiting.filter((other) => other !== cell);
}

function sendWaiting() {
  const next = [false, true].flatMap((long) => {
    const alike = (cells) => cells.filter((cell) => isLong(cell) === long);
    return alike(queue.waiting).slice(0, Math.max(JOBS_AT_ONCE - alike(queue.sent).length, 0));
  });
  sending = Promise.all(next.map(send));
  return sending;
}

async function poll() {
  while (jobsLeft() || !isAnswering) {
    isAnswering = await answered(() => sendWaiting().then(readCells));
    announce();
    await pause(POLL_MS);
  }
}

function startPolling() {
  polling ??= guarded(poll)().finally(() => (polling = null));
}

export function resumeFilling() {
  if (queue.waiting.length) startPolling();
}

export async function loadCells() {
  refusals.clear();
  [{ gpu: hasGpu }] = await Promise.all([getCapabilities(), readCells()]);
  startPolling();
}

export function enqueue(cells) {
  queue.waiting.push(...cells);
  announce();
  startPolling();
}

export async function stop() {
  queue.waiting = [];
  announce();
  await Promise.allSettled([sending]);
  await readCells();
  await cancelJobs(liveIds);
  await readCells();
  announce();
}
