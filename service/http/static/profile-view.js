// Where the error lies, and the ways to run again on part of the inputs.

import { BinAxis } from "./bin-axis.js";
import { button, guarded, h, section, toggles } from "./dom.js";
import { errorCurve } from "./error-curve.js";
import { rangeRow } from "./form-fields.js";
import { heatMap } from "./heat-map.js";
import { counted, exact, toNumber, typedNumber } from "./numbers.js";
import { outcome } from "./outcome.js";
import { plot } from "./plot.js";
import { onRanges, run } from "./requests.js";

const FEW_RANGES = 6;
// Slots across a heat map. Given points are few, and would be specks at that.
const [MAP_SLOTS, GIVEN_MAP_SLOTS] = [64, 8];
const MEASURES = { max_ulp: "ULP", max_abs_error: "Absolute" };

function rangeForm(result, axes, isGiven) {
  const rows = axes.map(({ name }) => {
    const ends = (result.request.ranges?.[name] ?? []).map((end) => end !== null && exact(end));
    return rangeRow(name, h("code", name), (end) => ({ value: ends[end] }));
  });
  const read = (row) => [...row.querySelectorAll("input")].map((input) => typedNumber(input.value));
  const onsubmit = guarded((event) => {
    event.preventDefault();
    const ranges = axes.map(({ name }, index) => [name, read(rows[index])]);
    return run(onRanges(result, Object.fromEntries(ranges)));
  });
  const label = isGiven ? "Sweep this range in place of the points" : "Run on this range";
  return h("form.actions.small", { onsubmit }, rows, h("button", label));
}

/** None for given points, since a range of inputs would be another question. */
function rerunOnSelection(result, axes, isGiven) {
  if (isGiven) return null;
  return guarded(({ x, y }) => {
    const ranges = axes.map((axis, index) => [axis.name, axis.rangeBetween([x, y][index])]);
    if (ranges.some(([, ends]) => !ends)) throw new Error("No input was judged there.");
    return run(onRanges(result, Object.fromEntries(ranges)));
  });
}

function curveSection(result, isGiven, signal) {
  const axes = [new BinAxis(result, 0)];
  let measure = "max_ulp";
  const { element, redraw } = plot({
    label: "Worst error against input",
    figure: (colours, width) => errorCurve(result, axes[0], { measure, isGiven }, colours, width),
    onSelect: rerunOnSelection(result, axes, isGiven),
    signal,
  });
  const measures = toggles(Object.values(MEASURES), (index) => {
    measure = Object.keys(MEASURES)[index];
    redraw();
  });
  const hint = [
    "The worst error in each slice, blank where nothing was judged. The axis is even in representable values. ",
    toNumber(result.tolerance.atol) > 0 && "An error under atol passes, however many ULP it is. ",
    !isGiven && h("span.with-mouse", "Drag across the plot to run again on that range."),
  ];
  return section(
    "Error against input",
    hint,
    h("div.title", outcome(result), h("div.segmented", measures)),
    element,
    rangeForm(result, axes, isGiven),
  );
}

function heatMapSection(result, isGiven, signal) {
  const axes = [0, 1].map(
    (axis) => new BinAxis(result, axis, isGiven ? GIVEN_MAP_SLOTS : MAP_SLOTS),
  );
  const map = (role) => {
    const figure = (colours, width) => heatMap(result, axes, role, colours, width);
    const label = `Heat map of the ${role}'s worst error`;
    return h(
      "div",
      h("h3", role),
      plot({ label, figure, onSelect: rerunOnSelection(result, axes, isGiven), signal }).element,
    );
  };
  const hint = [
    "The worst finite error in each box, over any further variables. A blank box had no input. ",
    !isGiven && h("span.with-mouse", "Drag a box to run again on it."),
  ];
  const maps = h("div.columns", map("candidate"), result.baseline && map("baseline"));
  return section(
    "Error against inputs",
    hint,
    outcome(result),
    maps,
    rangeForm(result, axes, isGiven),
  );
}

/** `isGiven` says that the inputs are given points. */
export function profileSection(result, isGiven, signal) {
  const { bins, variables } = result.profile;
  return (
    bins.length > 0 &&
    (variables.length === 1 ? curveSection : heatMapSection)(result, isGiven, signal)
  );
}

/** A noisy edge leaves many slivers, so ranges too narrow to see in the plot are folded away. */
function rangeList(result, ranges) {
  const axis = new BinAxis(result, 0);
  const width = ([low, high]) => axis.positionOf(toNumber(high)) - axis.positionOf(toNumber(low));
  const leastWidth = ranges.length > FEW_RANGES ? Math.max(...ranges.map(width)) / 20 : 0;
  const narrow = ranges.filter((ends) => width(ends) < leastWidth);
  // Rounding could move an end onto a failing input, so all digits are shown.
  const chip = (ends) =>
    button(h("code", `[${ends.map(exact).join(", ")}]`), () =>
      run(onRanges(result, { [axis.name]: ends })),
    );
  return [
    h("div.actions", ranges.filter((ends) => !narrow.includes(ends)).map(chip)),
    narrow.length > 0 &&
      h(
        "details.more",
        h("summary.hint", counted(narrow.length, "narrow range")),
        h("div.actions.small", narrow.map(chip)),
      ),
  ];
}

export function rangeSections(result, isGiven) {
  const [name] = result.profile.variables;
  const action = isGiven ? "sweep it in place of the points" : "run again on it";
  const list = (title, hint, ranges) =>
    ranges.length > 0 &&
    section(title, `${hint} Press one to ${action}.`, rangeList(result, ranges));
  return [
    list("Safe ranges", `The longest runs of ${name} with no violation.`, result.safe_ranges),
    list(
      "Decided ranges",
      `Runs of ${name} where every input could be judged.`,
      result.decided_ranges,
    ),
  ];
}
