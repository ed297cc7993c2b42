// Every registered instance, with those in doubt first, and the means to override its status.

import { get } from "../api.js";
import { confirm } from "../confirm.js";
import { h } from "../dom.js";
import { attribution, duration, NONE, number } from "../format.js";
import { badge, card, listing, preservationNotice, table, tiles } from "../parts.js";

/** @import { Listing, Preservation } from "../api.js" */
/**
 * @typedef {object} Instance
 * @property {string} service
 * @property {string} id
 * @property {Status} status
 * @property {Status} reported
 * @property {{ status: Status, who: string, message: string } | null} override
 * @property {boolean} suspect
 * @property {boolean} stale
 * @property {number | null} kept_for Seconds for which the override of an absent instance is kept.
 * @property {string} address
 * @property {string} zone
 * @property {Record<string, string>} metadata
 * @property {number} age
 */
/** @typedef {{ list: Listing<Instance>, services: number, up: number, not_up: number, doubtful: number, preservation: Preservation | null }} Answer */

/** @typedef {"starting" | "up" | "down" | "out_of_service" | "unknown"} Status */
/** @type {Record<Status, [string, import("../parts.js").Tone]>} */
const STATUSES = {
  starting: ["Starting", "warn"],
  up: ["Up", "good"],
  down: ["Down", "bad"],
  out_of_service: ["Out of service", "held"],
  unknown: ["Unknown", "warn"],
};
/** @type {Status[]} */
const OVERRIDES = ["out_of_service", "down", "up"];

/** @type {import("../route.js").Page} */
export const instances = {
  tab: "Instances",
  filter: "Filter instances",
  async load({ query, namespace }) {
    const answer = /** @type {Answer} */ (await get("instances", query));
    const { list, services, up, not_up, doubtful, preservation } = answer;
    const nothing = "No instance is registered in this namespace.";
    return [
      h("h1", {}, "Instances"),
      preservationNotice(preservation),
      tiles(
        ["Services", number(services)],
        ["Up", number(up)],
        ["Not up", number(not_up), not_up > 0 && "warn"],
        ["Suspect or stale", number(doubtful), doubtful > 0 && "bad"],
      ),
      card(
        "",
        listing(list, nothing, (rows) => draw(rows, namespace)),
      ),
    ];
  },
};

/** @type {(rows: Instance[], namespace: string) => HTMLElement} */
const draw = (rows, namespace) =>
  table(
    rows,
    [
      ["Service", (i) => i.service, "name"],
      ["Instance", (i) => h("div", {}, i.id, metadata(i)), "name"],
      ["Status", (i) => (i.kept_for === null ? standing(i) : absence(i)), "name"],
      ["Address", (i) => h("div", { class: "address" }, i.address), "name"],
      ["Zone", (i) => i.zone || NONE, "name"],
      ["Age", (i) => (i.kept_for === null ? duration(i.age) : NONE), "number"],
      ["Override", (i) => overrideButton(i, namespace), "number"],
    ],
    (i) => `${i.service}\n${i.id}`,
  );

/** @param {Instance} instance */
const metadata = (instance) => {
  const pairs = Object.entries(instance.metadata).map((pair) => pair.join("="));
  return h("small", { class: "clipped", title: pairs.join("\n") }, pairs.join(" · "));
};

/** @param {Status} status */
const spelled = (status) => STATUSES[status][0].toLowerCase();

/** @param {Instance} instance */
const standing = ({ status, reported, override, suspect, stale }) =>
  h(
    "div",
    {},
    h(
      "div",
      { class: "badges" },
      badge(...STATUSES[status]),
      stale && badge("Stale", "bad"),
      suspect && badge("Suspect", "warn"),
    ),
    stale && h("small", {}, "Its lease has ended"),
    suspect && h("small", {}, "Its agent is gone"),
    override &&
      h(
        "small",
        {},
        `Reports ${spelled(reported)}; overridden to ${spelled(override.status)}`,
        attribution(override),
      ),
  );

/** @param {Instance} instance */
const absence = ({ override, kept_for }) =>
  h(
    "div",
    {},
    h("div", { class: "badges" }, badge("Absent", "held")),
    override &&
      h(
        "small",
        {},
        `If it returns within ${duration(kept_for ?? 0)}, `,
        `it is overridden to ${spelled(override.status)}`,
        attribution(override),
      ),
  );

/**
 * One button both sets and clears, so that it keeps the focus from one to the other.
 * @type {(instance: Instance, namespace: string) => HTMLElement}
 */
const overrideButton = ({ service, id, override }, namespace) => {
  const attributes = { type: "button", "data-clears": override !== null };
  const button = h("button", attributes, override ? "Clear override…" : "Override…");
  button.addEventListener("click", () => {
    const clears = button.hasAttribute("data-clears");
    const choices = OVERRIDES.map((value) => h("option", { value }, STATUSES[value][0]));
    const status = h("select", {}, ...choices);
    const effect = clears
      ? "The status that it reports counts again."
      : "Only an instance that is up gets calls, and no override helps one that reports starting or down.";
    confirm({
      verb: clears ? "Clear override" : "Override",
      subject: `${id} of ${service}`,
      effect: `${effect} This covers one instance`,
      namespace,
      choice: !clears && h("label", {}, "Status", status),
      anonymous: clears,
      request: () => ["override", { service, id, status: clears ? null : status.value }],
    });
  });
  return button;
};
