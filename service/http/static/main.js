// Starts the dashboard and routes `#/page/id?query` to a page.

import { isSilence, NO_ANSWER, pause, renewToken, storedToken, storeToken } from "./api.js";
import { cataloguePage } from "./catalogue-page.js";
import { comparePage } from "./compare-page.js";
import { button, fill, guarded, h } from "./dom.js";
import { entryPage } from "./entry-page.js";
import { formPage } from "./form-page.js";
import { historyPage } from "./history-page.js";
import { resumeFilling } from "./matrix-cells.js";
import { reportPage } from "./report-page.js";
import { scanPage } from "./scan-page.js";

const THEME_KEY = "ulpgate.theme";
const RETRY_MS = 2000;
// A page fills `view`. `signal` aborts when the user leaves it.
const PAGES = new Map([
  ["catalogue", (visit) => (visit.id ? entryPage : cataloguePage)(visit)],
  ["compare", comparePage],
  ["evaluate", formPage],
  ["scan", scanPage],
  ["history", historyPage],
  ["reports", reportPage],
]);

let leaving = new AbortController();
const scrolls = new Map(); // by step of the browser's history

/** The browser would restore the scroll before the page is there. Returns how to do it after. */
function keepScroll(signal) {
  if (!history.state) history.replaceState({ step: Math.random() }, "");
  const { step } = history.state;
  signal.addEventListener("abort", () => scrolls.set(step, scrollY));
  const top = scrolls.get(step);
  return () => top && !signal.aborted && scrollTo(0, top);
}

async function showFailure(view, error, signal) {
  const message = isSilence(error) ? NO_ANSWER : error.message;
  fill(
    view,
    h(
      "section.card",
      h("h1", "Nothing to show"),
      h("p.problem", { role: "alert" }, message),
      button(error.status === 401 ? "Enter the token" : "Try again", route),
    ),
  );
  if (!isSilence(error)) return;
  await pause(RETRY_MS);
  if (!signal.aborted) route();
}

async function route() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const restoreScroll = keepScroll(signal);
  const [path, query] = location.hash.slice(2).split("?");
  const [first, id = ""] = path.split("/");
  const name = first || "catalogue";
  for (const link of document.querySelectorAll(".masthead nav a")) {
    link.setAttribute("aria-current", link.hash === `#/${name}` ? "page" : "false");
  }
  const view = h("div.page", h("p.hint.loading", "Loading…"));
  const main = document.querySelector("main");
  fill(main, view);
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
  document.title = `${name[0].toUpperCase()}${name.slice(1)} · ulpgate`;
  try {
    if (!PAGES.has(name)) throw new Error("The dashboard has no such page.");
    const page = PAGES.get(name);
    await page({ view, id: decodeURIComponent(id), query: new URLSearchParams(query), signal });
    restoreScroll();
  } catch (error) {
    await showFailure(view, error, signal);
  }
}

function startTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const systemTheme = () => (system.matches ? "dark" : "light");
  const theme = () => localStorage.getItem(THEME_KEY) ?? systemTheme();
  const apply = () => {
    document.documentElement.style.colorScheme = theme();
    dispatchEvent(new Event("themechange"));
  };
  document.getElementById("theme").addEventListener("click", () => {
    const next = theme() === "dark" ? "light" : "dark";
    if (next === systemTheme()) localStorage.removeItem(THEME_KEY);
    else localStorage.setItem(THEME_KEY, next);
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}

function startTokenButton() {
  const forget = document.getElementById("forget-token");
  const wanted = document.getElementById("token-wanted");
  const update = () => {
    forget.hidden = !storedToken();
    wanted.hidden ||= Boolean(storedToken());
  };
  wanted.querySelector("button").addEventListener(
    "click",
    guarded(() => renewToken(null)),
  );
  addEventListener("tokenwanted", () => (wanted.hidden = false));
  addEventListener("storage", () => dispatchEvent(new Event("tokenchange"))); // from another tab
  forget.addEventListener("click", () => {
    storeToken(null);
    route();
  });
  addEventListener("tokenchange", update);
  update();
}

history.scrollRestoration = "manual";
startTheme();
startTokenButton();
addEventListener("hashchange", route);
route();
resumeFilling();
