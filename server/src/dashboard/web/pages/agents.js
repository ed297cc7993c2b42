// Who is connected, and whether each obeys the latest policies.

import { get } from "../api.js";
import { h } from "../dom.js";
import { duration, NONE, number } from "../format.js";
import { badge, card, listing, table, tiles } from "../parts.js";

/**
 * @typedef {object} Agent
 * @property {string} service
 * @property {string} instance
 * @property {string} version
 * @property {number} revision
 * @property {{ revision: number, reason: string } | null} refused
 * @property {string[]} unknown_keys
 * @property {number} resources
 * @property {number | null} age
 */
/** @typedef {{ list: import("../api.js").Listing<Agent>, revision: number, connected: number, behind: number }} Answer */

/** @type {import("../route.js").Page} */
export const agents = {
  tab: "Agents",
  filter: "Filter agents",
  async load({ query }) {
    const { list, connected, behind, revision } = /** @type {Answer} */ (
      await get("agents", query)
    );
    const nothing = "No agent is connected to this namespace.";
    return [
      h("h1", {}, "Agents"),
      tiles(
        ["Connected", number(connected)],
        ["Behind", number(behind), behind > 0 && "warn"],
        ["Policy revision", String(revision)],
      ),
      card(
        "",
        listing(list, nothing, (rows) => draw(rows, revision)),
      ),
    ];
  },
};

/** @type {(agent: Agent, latest: number) => HTMLElement} */
const standing = ({ refused, revision, unknown_keys }, latest) => {
  if (refused) {
    return h(
      "div",
      {},
      badge(`Refused ${refused.revision}`, "bad"),
      h("small", {}, refused.reason),
    );
  }
  if (unknown_keys.length > 0) {
    const ignored = h("small", {}, `It ignores ${unknown_keys.join(", ")}`);
    return h("div", {}, badge("Too old", "bad"), ignored);
  }
  return revision < latest ? badge("Behind", "warn") : badge("Up to date", "good");
};

/** @type {(rows: Agent[], latest: number) => HTMLElement} */
const draw = (rows, latest) =>
  table(rows, [
    ["Service", (a) => a.service, "name"],
    ["Instance", (a) => a.instance || NONE, "name"],
    ["Policies", (a) => standing(a, latest), "name"],
    ["Revision", (a) => String(a.revision), "number"],
    ["Resources", (a) => number(a.resources), "number"],
    ["Connected for", (a) => duration(a.age), "number"],
    ["Version", (a) => a.version || NONE, "number"],
  ]);
