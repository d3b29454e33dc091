// Keeps <main> up to date. It is patched in place, so focus, typing, scrolling and open details survive.
"use strict";

const INTERVAL = 1000;
const main = document.querySelector("main");
const connection = document.getElementById("connection");

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    const isTyped = name === "value" && old.name === "value";
    if (name === "open" || isTyped || old.getAttribute(name) === value) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const spare = new Map();
  for (const child of old.childNodes) {
    if (!spare.has(identity(child))) spare.set(identity(child), []);
    spare.get(identity(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [spare.get(identity(child))?.shift(), child]);
  for (const unused of [...spare.values()].flat()) unused.remove();
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) patch(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

// Blank text would be matched out of order, and moving an element to make room for it takes its focus.
function dropBlanks(root) {
  for (const parent of root.querySelectorAll("main, section, tbody, svg, nav.tabs, .actions, .legend")) {
    for (const child of [...parent.childNodes]) {
      if (child.nodeType === Node.TEXT_NODE && !child.nodeValue.trim()) child.remove();
    }
  }
  return root;
}

function show(state, text) {
  connection.className = state;
  if (connection.textContent !== text) connection.textContent = text;
}

async function refresh() {
  const began = performance.now();
  // Patching would undo a selection that someone is about to copy.
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      const response = await fetch(main.dataset.refresh, { redirect: "error", signal: AbortSignal.timeout(30000) });
      if (!response.ok) throw new Error(`status ${response.status}`);
      const page = dropBlanks(new DOMParser().parseFromString(await response.text(), "text/html"));
      patch(main, page.querySelector("main"));
      document.title = page.title;
      show("live", main.dataset.refresh ? "Live" : "");
    } catch {
      show("stale", "Not updating. Trying again…");
    }
  }
  // A slow server is asked less often.
  if (main.dataset.refresh) setTimeout(refresh, Math.max(INTERVAL, 5 * Math.min(performance.now() - began, 5000)));
}

if (main.dataset.refresh) {
  dropBlanks(document);
  show("live", "Live");
  setTimeout(refresh, INTERVAL);
}
