// A draft is what the form's controls hold, by their names: text as it was typed, and ticks. So it
// can be kept whether or not it reads as a request. A control is named by its path in a request,
// and the controls of a row by its number, as in `ranges.0.name`.

import { fieldError } from "./api.js";
import { quoted } from "./curl.js";
import { exact, parseJson, toJson, typedNumber } from "./numbers.js";
import { IMPLEMENTATION } from "./schema.js";
import {
  ALL_FORMATS,
  asImplementation,
  LANGUAGES,
  lengthText,
  ROLES,
  splitSide,
} from "./vocabulary.js";

export const TERMS = ["ulp", "rtol", "atol"];
const EXTRAS = Object.values(LANGUAGES).flatMap(({ extras }) => extras);
export const OPTIONS = Object.keys(IMPLEMENTATION).filter(
  (name) => !(name in LANGUAGES) && !EXTRAS.includes(name),
);
const AS_THEY_ARE = [
  "reference",
  "scale",
  "precondition",
  "fpcore",
  "output_dtype",
  "backend",
  "arch",
  "parity",
  "repair",
];
const WHOLE_NUMBERS = ["samples", "seed"];

/** The paths of a group's rows. */
export function rowsOf(draft, group) {
  const rows = [];
  while (`${group}.${rows.length}.name` in draft) rows.push(`${group}.${rows.length}`);
  return rows;
}

const isGiven = ([, value]) => value != null && value !== false && value !== "";
export const given = (pairs) => Object.fromEntries(pairs.filter(isGiven));
const unlessEmpty = (object) => (Object.keys(object).length ? object : null);
const under = (path, object) =>
  Object.entries(object).map(([name, value]) => [`${path}.${name}`, value]);

/** A report names an uploaded tensor, and does not hold it. */
export const uploadedVariables = ({ points }) =>
  Object.keys(points ?? {}).filter((name) => !Array.isArray(points[name]));

function sideDraft(role, side) {
  const { language, text, options } = splitSide(side);
  const { launch, flags } = options;
  const extras = {
    launch: launch && toJson(launch),
    flags: Array.isArray(flags) ? flags.map(quoted).join(" ") : flags,
  };
  return [[role, text], ...under(role, { ...options, ...extras, language })];
}

const end = (value) => (value == null ? null : exact(value));

export const rangesDraft = (ranges) =>
  Object.entries(ranges).flatMap(([name, ends], row) =>
    under(`ranges.${row}`, { name, 0: end(ends[0]), 1: end(ends[1]) }),
  );

export function toDraft(request) {
  const { approximation, dtype, ranges, tolerance, length, points, origins, ...rest } = request;
  const uploaded = uploadedVariables(request);
  const listed = Object.entries(points ?? {}).filter(([name]) => !uploaded.includes(name));
  const owned = [...ROLES, ...AS_THEY_ARE, ...WHOLE_NUMBERS];
  const others = given([
    ...Object.entries(rest).filter(([name]) => !owned.includes(name)),
    ["points", unlessEmpty(Object.fromEntries(listed))],
  ]);
  const isCustom = tolerance?.constructor === Object;
  return given([
    ["approximation", [approximation ?? []].flat().join(", ")],
    ...ROLES.flatMap((role) => sideDraft(role, request[role])),
    ...[dtype ?? "fp16"].flat().map((name) => [`dtype.${name}`, true]),
    ...rangesDraft(ranges ?? { x: [] }),
    ...uploaded.flatMap((name, row) =>
      under(`points.${row}`, { name, tensor: origins?.[name]?.match(/\.\w+:(.*)/)?.[1] }),
    ),
    ["tolerance", isCustom ? "custom" : tolerance],
    ...TERMS.map((term) => [`tolerance.${term}`, isCustom && end(tolerance[term])]),
    ["length", length && lengthText(length)],
    ...AS_THEY_ARE.map((name) => [name, request[name]]),
    ...WHOLE_NUMBERS.map((name) => [name, end(request[name])]),
    ["other", unlessEmpty(others) && toJson(others)],
  ]);
}

// Not trimmed, so that an error's line and column match the box.
export const unlessBlank = (value) => (value?.trim?.() === "" ? null : value);

function readObject(draft, name) {
  try {
    const object = parseJson(unlessBlank(draft[name]) ?? "{}");
    if (object?.constructor !== Object) throw new SyntaxError("expected an object in braces");
    return object;
  } catch (error) {
    throw fieldError(name, error.message);
  }
}

const entryNamed = (name, entries) => entries.find(({ id }) => id === name?.trim().toLowerCase());

/** The entry's own side, where the draft names one entry and that has one formula for it. */
export function entrySide(draft, role, entries) {
  const entry = entryNamed(draft.approximation, entries);
  return entry && !varies(entry, role) ? entry.request[role] : null;
}

function readSide(draft, role, entries) {
  const language = draft[`${role}.language`] ?? "formula";
  const read = (name) => {
    const path = `${role}.${name}`;
    return name === "launch"
      ? unlessBlank(draft[path]) && readObject(draft, path)
      : unlessBlank(draft[path]);
  };
  const options = given(
    [...OPTIONS, ...LANGUAGES[language].extras].map((name) => [name, read(name)]),
  );
  const text = unlessBlank(draft[role]);
  if (text)
    return language === "formula" && !unlessEmpty(options)
      ? text
      : { [language]: text, ...options };
  if (!unlessEmpty(options)) return null;
  const own = language === "formula" && entrySide(draft, role, entries);
  if (own) return { ...asImplementation(own), ...options };
  throw fieldError(
    role,
    `write the ${role} that these options are for: ${Object.keys(options).join(", ")}`,
  );
}

/** [variable, value] of each row that has a value. */
function readRows(draft, group, valueOf) {
  const found = new Map();
  for (const row of rowsOf(draft, group)) {
    const [name, value] = [draft[`${row}.name`].trim(), valueOf(row)];
    if (!value) continue;
    if (!name || found.has(name))
      throw fieldError(`${row}.name`, "give each row a variable of its own");
    found.set(name, value);
  }
  return [...found];
}

export function readRanges(draft) {
  const endsOf = (row) => {
    const ends = [0, 1].map((end) => typedNumber(draft[`${row}.${end}`] ?? ""));
    return ends.some((end) => end !== null) && ends;
  };
  return unlessEmpty(Object.fromEntries(readRows(draft, "ranges", endsOf)));
}

function readLength(text = "") {
  if (/\b\d{1,3},\d{3}\b/.test(text))
    throw fieldError(
      "length",
      "this could be one length or several; drop the comma, or put a space after it",
    );
  const parts = text
    .replaceAll(/\s*=\s*/g, "=")
    .split(/[\s,]+/)
    .filter(Boolean);
  if (!parts.length) return null;
  if (!parts.every((part) => part.includes("="))) return parts.map(typedNumber);
  return Object.fromEntries(
    parts.map((part) => part.split("=")).map(([name, each]) => [name, typedNumber(each)]),
  );
}

function readTolerance(draft) {
  if (draft.tolerance !== "custom") return draft.tolerance;
  return Object.fromEntries(
    TERMS.map((term) => [term, typedNumber(draft[`tolerance.${term}`] ?? "") ?? 0]),
  );
}

/** Throws an `ApiError` that names the control at fault. */
export function toRequest(draft, entries) {
  const formats = ALL_FORMATS.filter((name) => draft[`dtype.${name}`]);
  const boxes = given([
    ["approximation", draft.approximation?.trim()],
    ...ROLES.map((role) => [role, readSide(draft, role, entries)]),
    ["dtype", formats.length > 0 && formats],
    ["ranges", readRanges(draft)],
    ["tolerance", readTolerance(draft)],
    ["length", readLength(draft.length)],
    ...AS_THEY_ARE.map((name) => [name, unlessBlank(draft[name])]),
    // In a whole number, a comma before three digits can only be a thousands separator.
    ...WHOLE_NUMBERS.map((name) => [
      name,
      typedNumber((draft[name] ?? "").replaceAll(/,(?=\d{3}\b)/g, "")),
    ]),
  ]);
  const others = readObject(draft, "other");
  const twice = Object.keys(others).find((name) => Object.hasOwn(boxes, name));
  if (twice) throw fieldError("other", `${twice} is also set in its own box; keep one of the two`);
  if (!boxes.dtype && !others.dtype) throw fieldError("dtype", "choose at least one format");
  return { ...boxes, ...others };
}

/** The uploads of a draft. `files` has the file controls' files, by name. */
export function toTensors(draft, files) {
  const tensorOf = (row) => {
    const [file] = files.get(`${row}.file`) ?? [];
    if (!file && draft[`${row}.name`].trim())
      throw fieldError(`${row}.file`, "choose this variable's file, or remove the row");
    return file && { file, tensor: draft[`${row}.tensor`]?.trim() };
  };
  return readRows(draft, "points", tensorOf).map(([name, { file, tensor }]) => ({
    part: tensor ? `${name}:${tensor}` : name,
    file,
    field: `points.${name}`,
  }));
}

/** The other way: writes the tensors' names into a draft, and gives its file controls' files. */
export function fromTensors(draft, uploads) {
  return rowsOf(draft, "points").flatMap((row) => {
    const upload = uploads.find(({ field }) => field === `points.${draft[`${row}.name`]}`);
    if (upload) draft[`${row}.tensor`] = upload.part.split(":").slice(1).join(":");
    return upload ? [[`${row}.file`, [upload.file]]] : [];
  });
}

/** Whether some format or length of an entry has its own value for a field. */
export const varies = (entry, name) => entry.variants.some(({ request }) => name in request);

/** Less what only repeats its entry, so that the service sees the entry judged as catalogued. */
export function withoutDefaults(request, entries) {
  const entry = entryNamed([request.approximation].flat().join(), entries);
  if (!entry) return request;
  const spelling = (fields, name) => toJson(toRequest(toDraft({ [name]: fields[name] }), [])[name]);
  const isDefault = (name) =>
    name !== "dtype" &&
    name in entry.request &&
    !varies(entry, name) &&
    spelling(request, name) === spelling(entry.request, name);
  return Object.fromEntries(Object.entries(request).filter(([name]) => !isDefault(name)));
}
