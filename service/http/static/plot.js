// Draws Plotly figures in the page's theme, and again when the theme or the width changes.

import { fill, h } from "./dom.js";

const COLOURS = [
  "text",
  "muted",
  "line",
  "card",
  "candidate",
  "baseline",
  "unsafe",
  "overflow",
  "nan",
];
const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false, scrollZoom: false };

/** Plotly reads a subset of HTML in every label, so text from a report goes through this. */
export const plain = (text) =>
  String(text).replaceAll(/[&<>%$]/g, (sign) => `&#${sign.charCodeAt(0)};`);

let library;

/** The bundle is large, so only a page with a plot loads it. */
function loadPlotly() {
  library ??= new Promise((resolve, reject) => {
    const onerror = () => {
      library = null;
      reject(new Error("The plotting library did not load. Reload the page to try again."));
    };
    document.head.append(
      h("script", { src: "static/plotly.min.js", onload: () => resolve(window.Plotly), onerror }),
    );
  });
  return library;
}

function themeColours(element) {
  const resolve = (name) => {
    element.style.color = `var(--${name})`;
    return [name, getComputedStyle(element).color];
  };
  return Object.fromEntries(COLOURS.map(resolve));
}

export const faded = (colour, opacity) =>
  colour.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);

function themed(layout, colours, width) {
  const axis = {
    gridcolor: faded(colours.line, 0.6),
    linecolor: colours.line,
    zeroline: false,
    automargin: true,
  };
  const font = { family: getComputedStyle(document.body).fontFamily, size: width < 500 ? 11 : 12 };
  // On a phone the legend needs the margins' width too.
  const legendPlace =
    width < 400
      ? { xref: "container", yref: "container", y: 1, yanchor: "top" }
      : { y: 1.03, yanchor: "bottom" };
  return {
    width,
    font: { ...font, color: colours.muted },
    paper_bgcolor: colours.card,
    plot_bgcolor: colours.card,
    margin: { l: 8, r: 12, t: 8, b: 8 },
    legend: {
      orientation: "h",
      x: 0,
      ...legendPlace,
      font: { color: colours.text },
      tracegroupgap: 0,
    },
    hoverlabel: {
      bgcolor: colours.card,
      bordercolor: colours.muted,
      align: "left",
      font: { ...font, color: colours.text },
    },
    dragmode: false,
    template: { layout: { xaxis: axis, yaxis: axis } },
    ...layout,
  };
}

/**
 * `figure(colours, width)` gives `{data, layout}`. `onSelect` gets a dragged box's `{x, y}` ranges.
 * Returns the element, and `redraw` for when the figure has changed.
 */
export function plot({ label, figure, signal, onSelect }) {
  const canvas = h("div");
  const element = h("div.plot", { role: "img", "aria-label": label }, canvas);
  let drawnWidth = 0;

  async function redraw() {
    const Plotly = await loadPlotly().catch((error) =>
      fill(element, h("p.problem", error.message)),
    );
    if (!Plotly || signal.aborted || !element.clientWidth) return;
    const isFirst = !drawnWidth;
    drawnWidth = element.clientWidth;
    const colours = themeColours(element);
    const { data, layout } = figure(colours, drawnWidth);
    // On a touch screen a drag must scroll the page; the boxes under the plot take a range there.
    if (onSelect && matchMedia("(hover: hover)").matches) layout.dragmode = "select";
    await Plotly.react(canvas, data, themed(layout, colours, drawnWidth), CONFIG);
    if (isFirst && onSelect)
      canvas.on?.("plotly_selected", (event) => event?.range && onSelect(event.range));
  }

  const observer = new ResizeObserver(() => element.clientWidth !== drawnWidth && redraw());
  observer.observe(element);
  addEventListener("themechange", redraw, { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    window.Plotly?.purge(canvas);
  });
  return { element, redraw };
}

/** The same look for each side in every figure: they differ in dash and mark as well as colour. */
export function sideStyle(role, colours) {
  const isCandidate = role === "candidate";
  return {
    name: role,
    line: {
      color: colours[role],
      width: isCandidate ? 2 : 1.5,
      dash: isCandidate ? "solid" : "4px,3px",
    },
    marker: {
      color: colours[role],
      size: isCandidate ? 6 : 9,
      symbol: isCandidate ? "circle" : "diamond-open",
    },
  };
}

/** A level across the whole figure, with an entry in the legend. */
export function levelLine(name, level, [from, to], colours) {
  const line = { color: colours.text, width: 1.2, dash: "9px,4px" };
  return {
    name: plain(name),
    x: [from, to],
    y: [level, level],
    mode: "lines",
    line,
    hoverinfo: "skip",
  };
}

export const ULP_FLOOR = 0.1;

/** A logarithmic axis that covers `values`, with a tick at every few powers of ten. */
export function logAxis(title, values, floor) {
  const logs = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  const low = floor ? Math.log10(floor) : Math.floor(Math.min(...logs, 0));
  const high = logs.reduce((most, log) => Math.max(most, log), low + 1);
  const step = Math.ceil((high - low) / 7);
  const powers = [];
  for (let power = Math.ceil(low / step) * step; power <= high + 0.3; power += step)
    powers.push(power);
  const label = (power) => (power < -2 || power > 4 ? `1e${power}` : String(Number(`1e${power}`)));
  return {
    type: "log",
    title: { text: title, standoff: 6 },
    range: [low - 0.04 * (high - low), high + 0.06 * (high - low)],
    tickvals: powers.map((power) => 10 ** power),
    ticktext: powers.map((power) => (floor && power === low ? "≤" : "") + label(power)),
    fixedrange: true,
  };
}

/** For a heat map of logarithms, over the range of a `logAxis`. */
export function colourScale(title, { range, tickvals, ticktext }, colours) {
  return {
    zmin: range[0],
    zmax: range[1],
    colorscale: [
      [0, faded(colours.candidate, 0.06)],
      [1, colours.candidate],
    ],
    colorbar: {
      title: { text: title },
      thickness: 10,
      outlinewidth: 0,
      xpad: 4,
      tickvals: tickvals.map(Math.log10),
      ticktext,
    },
  };
}
