"use strict";
// Every string becomes a text node or an attribute's value here, and so is never parsed as markup.

const $ = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function number(value) {
  if (value == null) return "none";
  const size = Math.abs(value);
  if (size && size < 1e-3) return value.toExponential(1).replace(".0e", "e");
  return size >= 1000 ? Math.round(value).toLocaleString("en") : String(+value.toPrecision(3));
}

const percent = (value) => (value == null ? "none" : `${+(100 * value).toFixed(1)}%`);
const plural = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const seriesColour = (index) => `var(--series-${index % 8})`;

/** From the colour of a poor result at 0 to that of a good one at 1. */
function merit(share) {
  const [low, high, part] = share < 0.5 ? ["poor", "fair", share] : ["fair", "good", share - 0.5];
  return `color-mix(in oklch, var(--${high}) ${Math.round(200 * part)}%, var(--${low}))`;
}
