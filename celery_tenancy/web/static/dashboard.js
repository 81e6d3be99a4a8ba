// Keeps a page up to date by fetching it again and changing only what differs. Every page works without this.
"use strict";

const main = document.querySelector("main");
const banner = document.getElementById("banner");
const RETRY_SECONDS = 2;
const PATIENCE_SECONDS = 20;

// A form's own `id` property is hidden by its field of that name.
const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("id") ?? node.dataset?.key}`;

// What the visitor is typing in, or has selected something in, is left as it is.
function isHeld(element) {
  if (element.matches("input, select, textarea")) return true;
  if (element.matches("form, section:has(table)") && element.querySelector("[type=checkbox]:checked, details[open]")) {
    return true;
  }
  const selection = getSelection();
  return !selection.isCollapsed && element.matches("table, p, pre, dl, ul, h1, h2") && selection.containsNode(element, true);
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  if (isHeld(old)) return;
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  updateChildren(old, fresh);
}

// Children with the same key are paired in order.
function updateChildren(old, fresh) {
  const unpaired = Map.groupBy(old.childNodes, keyOf);
  const pairs = [...fresh.childNodes].map((child) => [unpaired.get(keyOf(child))?.shift(), child]);
  for (const child of [...unpaired.values()].flat()) child.remove();
  let place = old.firstChild;
  for (const [kept, child] of pairs) {
    // Moving an element would reset its scroll position, so the text before it gives way.
    while (kept?.nodeType === Node.ELEMENT_NODE && place.nodeType !== Node.ELEMENT_NODE) {
      place = place.nextSibling;
      old.append(place.previousSibling);
    }
    if (kept === place) place = place.nextSibling;
    else old.insertBefore(kept ?? child, place);
    if (kept) update(kept, child);
  }
}

// Returns what to tell the visitor, which is nothing if all is well.
async function fetchAgain() {
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE_SECONDS * 1000) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return "The dashboard does not answer. This page keeps trying.";
  }
  const fresh = page.querySelector("main[data-refresh]");
  if (!response.ok || !fresh) {
    const cause = page.getElementById("problem")?.textContent ?? "Reload it: you may need to sign in.";
    return page.getElementById("banner")?.textContent || `This page is no longer up to date. ${cause}`;
  }
  const focused = document.activeElement;
  document.title = page.title;
  update(main, fresh);
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
  return "";
}

let timer;
let isFetching = false;

async function refresh() {
  clearTimeout(timer);
  if (document.hidden || isFetching) return;
  isFetching = true;
  try {
    const trouble = await fetchAgain();
    if (banner.textContent !== trouble) banner.textContent = trouble;
  } finally {
    isFetching = false;
    timer = setTimeout(refresh, 1000 * (banner.textContent ? RETRY_SECONDS : main.dataset.refresh));
  }
}

if (main.dataset.refresh) {
  timer = setTimeout(refresh, 1000 * main.dataset.refresh);
  document.addEventListener("visibilitychange", refresh);
}

// Reloading must neither repeat an action nor announce it again.
const address = new URL(document.getElementById("onward")?.href ?? location.href);
address.searchParams.delete("done");
if (document.querySelector("#onward, #notice")) history.replaceState(null, "", address);

// After a mistake in a form, the browser's own way back keeps what was typed.
document.getElementById("return")?.addEventListener("click", (event) => {
  if (document.referrer && history.length > 1) {
    event.preventDefault();
    history.back();
  }
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[name=q]");
  if (event.key === "/" && search && !event.target.matches("input, select, textarea")) {
    event.preventDefault();
    search.focus();
  }
});
