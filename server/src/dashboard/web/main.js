// Keeps the current page up to date, and says so when it cannot.

import { get, Lost } from "./api.js";
import { byId, h, update } from "./dom.js";
import { moment } from "./format.js";
import { listenForKeys } from "./keys.js";
import { agents } from "./pages/agents.js";
import { alerts } from "./pages/alerts.js";
import { instances } from "./pages/instances.js";
import { resource } from "./pages/resource.js";
import { resources } from "./pages/resources.js";
import { empty } from "./parts.js";
import { current, href } from "./route.js";

/** @import { Page, Route } from "./route.js" */

const PAGES = new Map(Object.entries({ resources, resource, instances, alerts, agents }));
/** @type {Page} */
const MISSING = { load: async () => [empty("There is no such page.")] };
const INTERVAL_MS = 1000;
/** A slow answer earns a rest this many times as long, so that a busy server is asked less. */
const REST = 3;
const LONGEST_REST_MS = 10_000;

const main = byId("page", HTMLElement);
const filter = byId("filter", HTMLInputElement);
const picker = byId("namespace", HTMLSelectElement);
const link = byId("link", HTMLElement);
const problem = byId("problem", HTMLElement);

/** Counts refreshes, so that a late answer cannot draw over a newer one. */
let turn = 0;
let timer = 0;
/** When the page on show was drawn, or 0 if none is. */
let drawnAt = 0;
let shown = "";

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const mine = ++turn;
  const route = current();
  const started = performance.now();
  let rest = INTERVAL_MS;
  try {
    const namespaces = /** @type {string[]} */ (await get("namespaces"));
    if (mine !== turn) return;
    drawPicker(route, namespaces);
    const [warnings, content] = await Promise.all([
      /** @type {Promise<string[]>} */ (get("warnings", { namespace: route.namespace })),
      (PAGES.get(route.page) ?? MISSING).load(route, namespaces),
    ]);
    if (mine !== turn) return;
    update(
      byId("warnings", HTMLElement),
      warnings.map((text) => h("p", { class: "notice" }, ...text.split("`").map(codeIfOdd))),
    );
    update(main, content);
    drawnAt = Date.now();
    report(null);
    rest = Math.min(Math.max(rest, REST * (performance.now() - started)), LONGEST_REST_MS);
  } catch (error) {
    if (mine !== turn) return;
    report(error instanceof Error ? error : new Error(String(error)));
  }
  timer = setTimeout(refresh, rest);
}

/** Text that stood between backticks is code. @type {(text: string, at: number) => Node | string} */
const codeIfOdd = (text, at) => (at % 2 ? h("code", {}, text) : text);

/** @param {Error | null} error */
function report(error) {
  const lost = error instanceof Lost;
  link.className = `badge ${error ? "bad" : "good"}`;
  update(link, [error ? "Not live" : "Live"]);
  problem.hidden = !error;
  main.classList.toggle("stale", Boolean(error));
  update(problem, [
    lost ? "Lost the server. Trying again." : error?.message,
    error && drawnAt > 0 && ` What you see is from ${moment(drawnAt / 1000)}.`,
  ]);
}

/** @type {(route: Route, namespaces: string[]) => void} */
const drawPicker = ({ namespace }, namespaces) => {
  const names = [...new Set([namespace, ...namespaces])].sort();
  update(
    picker,
    names.map((name) => h("option", { value: name, "data-key": name }, name)),
  );
  if (picker.value !== namespace) picker.value = namespace;
};

function navigate() {
  const route = current();
  const page = PAGES.get(route.page) ?? MISSING;
  const tabs = [...PAGES].map(([name, { tab }]) => {
    const here = name === (page.under ?? route.page);
    return tab && h("a", { href: href(name), "aria-current": here && "page" }, tab);
  });
  update(byId("nav", HTMLElement), tabs);
  document.title = [route.query.name ?? page.tab, route.namespace, "Fuseboard"]
    .filter(Boolean)
    .join(" · ");
  filter.hidden = !page.filter;
  filter.placeholder = `${page.filter}  ( / )`;
  filter.value = route.query.filter ?? "";
  // One resource's figures and buttons must never stand under another's address.
  const subject = href(route.page, { name: route.query.name ?? "" });
  if (subject !== shown) {
    if (main.contains(document.activeElement)) main.focus();
    main.replaceChildren();
    drawnAt = 0;
    shown = subject;
  }
  if (page.filter) scrollTo(0, 0);
  refresh();
}

filter.addEventListener("input", () => {
  const { page, query } = current();
  history.replaceState(null, "", href(page, { ...query, filter: filter.value, offset: "" }));
  clearTimeout(timer);
  timer = setTimeout(refresh, 120);
});
picker.addEventListener("change", () => {
  const { page, query } = current();
  location.hash = href(page, { ...query, namespace: picker.value, offset: "" });
});
byId("confirm", HTMLDialogElement).addEventListener("close", refresh);
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", navigate);
listenForKeys(main, filter);
navigate();
