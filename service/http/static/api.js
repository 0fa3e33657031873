// The only file that talks to the service. Paths are relative, so a proxy may add a prefix.

import { askForToken } from "./dialogs.js";
import { count, parseJson, toJson } from "./numbers.js";

const TOKEN_KEY = "ulpgate.token";
const CLIENT_KEY = "ulpgate.client";
const OWN_JOBS_KEY = "ulpgate.jobs";
const MOST_OWN_JOBS = 500;
const PAGE_SIZE = 1000;
export const NO_ANSWER = "The service is not answering. Trying again…";

export class ApiError extends Error {
  /** `status` is 0 where the service did not answer. */
  constructor(status, { message, field = null, position = null }) {
    super(message);
    Object.assign(this, { status, field, position });
  }
}

/** A fault that the page finds itself, in the shape of one that the service finds. */
export const fieldError = (field, message) => new ApiError(422, { field, message });

/** Jobs outlive a restart of the service, so these are worth another try. */
export const isSilence = (error) => [0, 502, 503, 504].includes(error.status);

export const storedToken = () => localStorage.getItem(TOKEN_KEY);

export function storeToken(token) {
  if (token) localStorage.setItem(TOKEN_KEY, token);
  else localStorage.removeItem(TOKEN_KEY);
  dispatchEvent(new Event("tokenchange"));
}

let asking = null; // requests that are refused together share one dialog

export async function renewToken(refused) {
  if (storedToken() !== refused) return;
  asking ??= askForToken(refused !== null).then((token) => {
    asking = null;
    storeToken(token);
  });
  await asking;
  if (!storedToken()) throw new ApiError(401, { message: "This service needs a token." });
}

/** `body` is a `FormData`, or a value to send as JSON. */
export async function fetchBlob(path, { method = "GET", body } = {}) {
  const token = storedToken();
  const isJson = body?.constructor === Object;
  const headers = {};
  if (token) headers.Authorization = `Bearer ${token}`;
  if (isJson) headers["Content-Type"] = "application/json";
  let response, content;
  try {
    response = await fetch(path, { method, headers, body: isJson ? toJson(body) : body });
    content = await response.blob();
  } catch {
    throw new ApiError(0, { message: "The service did not answer." });
  }
  if (response.ok) return content;
  if (response.status === 401) {
    await renewToken(token);
    return fetchBlob(path, { method, body });
  }
  // A proxy's error page is not in the service's shape.
  const error = content.type.includes("json") && parseJson(await content.text()).error;
  throw new ApiError(
    response.status,
    error || { message: `The service answered ${response.status}.` },
  );
}

const fetchJson = async (path, options) => parseJson(await (await fetchBlob(path, options)).text());
const post = (path, body) => fetchJson(path, { method: "POST", body });

export const reportPath = (id) => `reports/${encodeURIComponent(id)}`;
export const isUnfinished = ({ status }) => status === "queued" || status === "running";

export const getCapabilities = () => fetchJson("capabilities");
export const listEntries = () => fetchJson("approximations");
export const getEntry = (id) => fetchJson(`approximations/${encodeURIComponent(id)}`);
export const listReports = (query) => fetchJson(`reports?${new URLSearchParams(query)}`);
export const getReport = (id) => fetchJson(reportPath(id));
export const deleteReport = (id) => fetchBlob(reportPath(id), { method: "DELETE" });
export const checkRequest = (request) => post("check", request);

export const cancelReport = (id, query = {}) =>
  fetchBlob(`${reportPath(id)}/cancel?${new URLSearchParams(query)}`, { method: "POST" });

export async function listAllReports(query) {
  const items = [];
  for (;;) {
    const page = await listReports({ ...query, limit: PAGE_SIZE, offset: items.length });
    items.push(...page.items);
    if (!page.items.length || items.length >= page.total) return items;
  }
}

/** A browser refuses to read a file that was saved again, or removed, after it was chosen. */
async function refuseChanged({ file, field }) {
  try {
    await file.slice(0, 1).arrayBuffer();
  } catch {
    const message = `${file.name} has changed on disk since it was chosen. Choose it again.`;
    throw Object.assign(fieldError(field, message), { isStale: true });
  }
}

/** The size is checked here, since a browser that is cut off while it sends never sees the reply. */
async function formOf(request, uploads) {
  await Promise.all(uploads.map(refuseChanged));
  const { max_upload: limit } = await getCapabilities();
  const size = uploads.reduce((sum, { file }) => sum + file.size, 0);
  if (size > limit) {
    const message = `The files hold ${count(size)} bytes, and this service takes ${count(limit)}.`;
    throw new ApiError(413, { message });
  }
  const body = new FormData();
  if (request) body.append("request", toJson(request));
  for (const { part, file } of uploads) body.append(part, file);
  return body;
}

/** The ids of the latest jobs that this browser asked for, from any tab. */
export const ownJobs = () => JSON.parse(localStorage.getItem(OWN_JOBS_KEY)) ?? [];

/** Starts a job. An upload is `{part, file, field}`, where `field` is blamed for a fault of it. */
export async function submit(route, request, uploads = [], query = {}) {
  // Under one name, asking twice does not make a job look shared with someone else.
  const client = localStorage.getItem(CLIENT_KEY) ?? Math.random().toString(36).slice(2);
  localStorage.setItem(CLIENT_KEY, client);
  const path = `${route}?${new URLSearchParams({ wait: 0, client, ...query })}`;
  const report = await post(path, uploads.length ? await formOf(request, uploads) : request);
  localStorage.setItem(OWN_JOBS_KEY, toJson([...ownJobs(), report.id].slice(-MOST_OWN_JOBS)));
  return report;
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function tokenGiven() {
  dispatchEvent(new Event("tokenwanted"));
  while (!storedToken())
    await new Promise((resolve) => addEventListener("tokenchange", resolve, { once: true }));
}

/** For updates: awaits `action`, and gives whether the service answered. It waits for a token. */
export async function answered(action) {
  try {
    await action();
    return true;
  } catch (error) {
    if (error.status === 401) return tokenGiven().then(() => answered(action));
    if (!isSilence(error)) throw error;
    return false;
  }
}
