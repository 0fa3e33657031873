// Turns what the form of a comparison holds into a request, and back. See draft.js.

import { fieldError } from "./api.js";
import { given, rangesDraft, readRanges, unlessBlank } from "./draft.js";

const TEXTS = [
  ...["baseline", "candidate", "reference"].flatMap((role) => [role, `${role}_name`]),
  ...["vary", "precision", "trials", "seed", "fail_on", "arch", "timeout"],
];
const SWITCHES = ["backward", "stop_early"];
const isUploaded = ([, text]) => text === null;

/** The names of the files that came with a report's request, whose text it does not hold. */
export const uploadedFiles = ({ files }) =>
  Object.entries(files ?? {})
    .filter(isUploaded)
    .map(([name]) => name);

export const asUpload = (file) => ({ part: "files", file, field: "files" });

export function toComparisonDraft(request) {
  const text = (value) => (Array.isArray(value) ? value.join(", ") : value?.toString());
  return given([
    ...TEXTS.map((name) => [name, text(request[name])]),
    ...SWITCHES.map((name) => [name, request[name]]),
    ["sizes", String(request.sizes ?? "")],
    ["wanted", uploadedFiles(request)],
    ...rangesDraft(request.ranges ?? {}),
  ]);
}

/** The file control's files for a report's request: those that it holds, and those sent with it. */
export function comparisonFiles({ files }, uploads) {
  const held = Object.entries(files ?? {}).filter((pair) => !isUploaded(pair));
  const made = held.map(([name, text]) => new File([text], name));
  return [["files", [...made, ...uploads.map(({ file }) => file)]]];
}

/** The request and its uploads. Throws an `ApiError` that names the control at fault. */
export function toComparison(draft, files) {
  const chosen = files.get("files") ?? [];
  for (const role of ["baseline", "candidate"])
    if (!unlessBlank(draft[role])) throw fieldError(role, "write its Python, or open a file");
  if (!chosen.length && draft.wanted?.length) {
    const names = draft.wanted.join(", ");
    throw fieldError("files", `choose ${names} again, or press Remove to do without`);
  }
  const isSource = (name) => ["baseline", "candidate", "reference"].includes(name);
  const request = given([
    ...TEXTS.map((name) => [name, isSource(name) ? unlessBlank(draft[name]) : draft[name]?.trim()]),
    ...SWITCHES.map((name) => [name, draft[name]]),
    ["ranges", readRanges(draft)],
  ]);
  if (draft.sizes === "false") request.sizes = false;
  return [request, chosen.map(asUpload)];
}
