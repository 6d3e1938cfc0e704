"use strict";

// Children are added with append(), which makes a text node of every string.
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== false && value != null) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

// el("p.note", {title: "..."}, "text"), where the attributes may be left out.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  return fill(node, children[0]?.constructor === Object ? children.shift() : {}, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// A disclosure whose content is built when it is first opened.
function lazy(selector, summary, build, open = false) {
  const node = el(`details.${selector}`, { open }, el("summary", summary));
  const ensure = () => node.open && node.children.length === 1 && node.append(el("div.body", build()));
  node.addEventListener("toggle", ensure);
  ensure();
  return node;
}

// The first `size` items, and a button for more.
function paged(items, size, build) {
  const list = el("div.list");
  const more = el("button.more", { onclick: () => extend()?.querySelector("summary")?.focus() });
  let shown = 0;
  function extend() {
    const batch = items.slice(shown, shown + (shown ? 100 : size));
    const nodes = batch.map((item, index) => build(item, shown + index));
    list.append(...nodes);
    shown += nodes.length;
    more.hidden = shown === items.length;
    more.textContent = `Show more (${figure(items.length - shown)} left)`;
    return nodes[0];
  }
  extend();
  return el("div", list, more);
}

function facts(pairs) {
  const given = pairs.filter(([, value]) => value != null && value !== "" && value !== false);
  return el("dl.facts", given.map(([name, value]) => [el("dt", name), el("dd", value)]));
}

const COPIED_FOR = 1500; // milliseconds

function addCopyButton(block) {
  const code = block.querySelector("pre");
  const copy = el("button.copy", { "aria-live": "polite" }, "Copy");
  let timer;
  function say(label) {
    copy.textContent = label;
    clearTimeout(timer);
    timer = setTimeout(() => (copy.textContent = "Copy"), COPIED_FOR);
  }
  copy.onclick = async () => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(code.textContent);
      say("Copied");
    } catch {
      say("Selected"); // A page that is served without TLS has no clipboard.
    }
  };
  block.append(copy);
  return block;
}

const codeBlock = (text) => addCopyButton(el("div.code", el("pre", { tabindex: 0 }, text)));

const figure = (number) => number.toLocaleString("en-US", { maximumFractionDigits: 2 });
const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;
const seconds = (value) => `${+value.toFixed(value < 1 ? 3 : value < 100 ? 2 : 1)} s`;
const percent = (share) => `${Math.round(share * 100)}%`;
const px = (value) => `${value}px`;
