// Each form's draft, and the typed ones that it replaced. They last as long as the tab.

const KEY = "ulpgate.drafts";
const MOST_REPLACED = 10;

const forms = JSON.parse(sessionStorage.getItem(KEY)) ?? {};
const files = new WeakMap(); // by draft; a browser lets no page keep them past a reload
let kept;

/** The functions below then work on this form, which starts as `blank`. */
export function useForm(name, blank = {}) {
  kept = forms[name] ??= { draft: blank, isTyped: false, replaced: [] };
}

function save() {
  try {
    sessionStorage.setItem(KEY, JSON.stringify(forms));
  } catch {
    // It is past the browser's quota. A reload must not bring back an older draft in its place.
    sessionStorage.removeItem(KEY);
  }
}

export const currentDraft = () => kept.draft;
export const canUndo = () => kept.replaced.length > 0;

/** The files of each file control, by its name. */
export function currentFiles() {
  if (!files.has(kept.draft)) files.set(kept.draft, new Map());
  return files.get(kept.draft);
}

export function setControl(name, value) {
  if (value instanceof FileList) currentFiles().set(name, [...value]);
  else kept.draft[name] = value;
  kept.isTyped = true;
  save();
}

export function replaceDraft(draft, chosen = []) {
  if (kept.isTyped) kept.replaced = [...kept.replaced, kept.draft].slice(-MOST_REPLACED);
  Object.assign(kept, { draft, isTyped: false });
  files.set(draft, new Map(chosen));
  save();
}

/** Removes a row of a group, and numbers those after it down. */
export function removeRow(group, row) {
  const moved = (entries) =>
    entries.flatMap(([name, value]) => {
      const [own, number, ...rest] = name.split(".");
      if (own !== group || number < row) return [[name, value]];
      return number > row ? [[[group, number - 1, ...rest].join("."), value]] : [];
    });
  const chosen = moved([...currentFiles()]);
  kept.draft = Object.fromEntries(moved(Object.entries(kept.draft)));
  files.set(kept.draft, new Map(chosen));
  kept.isTyped = true;
  save();
}

/** A typed draft on show is kept too, at the far end, so that undoing loses nothing either. */
export function undoReplacing() {
  const draft = kept.replaced.pop();
  if (kept.isTyped) kept.replaced.unshift(kept.draft);
  Object.assign(kept, { draft, isTyped: true });
  save();
}
