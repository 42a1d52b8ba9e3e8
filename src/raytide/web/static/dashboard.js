// Fetches the page again and changes only what differs, so scroll, focus and typing survive.

const EVERY_MS = 2000;
const TIMEOUT_MS = 10000;
const lost = document.getElementById("lost");
const pointer = document.getElementById("pointer");
let timer;
let latest = 0;
let pointing = { clientX: -1, clientY: -1 };
let heardAt = new Date();

const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || ""}`;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const spare = new Map();
  for (const node of old.childNodes) {
    if (!spare.has(keyOf(node))) spare.set(keyOf(node), []);
    spare.get(keyOf(node)).push(node);
  }
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const node of [...spare.values()].flat()) node.remove();
  let next = old.firstChild;
  for (const [kept, node] of pairs) {
    if (kept) patch(kept, node);
    // Moving an element takes its focus, so its neighbours move around it instead.
    if (kept && (kept === next || kept.contains(document.activeElement))) next = kept.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

async function fetchPage() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  try {
    const response = await fetch(`/${location.search}`, { signal });
    if (response.ok) return { text: await response.text() };
    if (response.status === 403) return { trouble: "It has a new token: open its new address." };
  } catch {
    // Said below, like any other answer that is no page.
  }
  return { trouble: "Is raytide dashboard still running?" };
}

async function update() {
  clearTimeout(timer);
  const mine = ++latest;
  const { text, trouble } = await fetchPage();
  if (mine !== latest) return; // the reader has asked for another view since
  timer = setTimeout(() => document.hidden || update(), EVERY_MS);
  lost.hidden = !trouble;
  if (trouble) {
    const when = heardAt.toLocaleTimeString([], { hourCycle: "h23" });
    const message = `This page has lost its server, and has not changed since ${when}. ${trouble}`;
    if (lost.textContent !== message) lost.textContent = message; // or it is read aloud each time
    return;
  }
  heardAt = new Date();
  const page = new DOMParser().parseFromString(text, "text/html");
  document.title = page.title;
  patch(document.querySelector("main"), page.querySelector("main"));
  showReading();
}

function show(search) {
  history.replaceState(null, "", `/${search}`);
  return update();
}

document.addEventListener("input", ({ target }) => {
  const query = new URLSearchParams(location.search);
  query.set(target.name, target.value);
  query.delete("workers");
  show(`?${query}`);
});

document.addEventListener("click", async (event) => {
  const link = event.target.closest("a[href^='/?']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { search, hash } = link;
  document.querySelector("#filter input").value = new URLSearchParams(search).get("q") ?? "";
  await show(search);
  if (hash) document.querySelector(hash).scrollIntoView();
});

function showReading() {
  const { clientX, clientY } = pointing;
  const plot = document.elementFromPoint(clientX, clientY)?.closest(".plot");
  const box = plot?.getBoundingClientRect();
  const share = box ? (clientX - box.left) / box.width : -1;
  pointer.hidden = share < 0 || share >= 1;
  if (pointer.hidden) return;
  const pick = (text) => text.split("|")[Math.floor(share * text.split("|").length)];
  const moment = pick(plot.closest(".charts").dataset.moments);
  pointer.firstChild.textContent = `${moment} · ${pick(plot.dataset.readings)}`;
  pointer.style.translate = `${clientX + scrollX}px ${box.top + scrollY}px`;
  pointer.style.height = `${box.height}px`;
  pointer.style.setProperty("--share", share);
}

document.addEventListener("pointermove", (event) => {
  pointing = event;
  showReading();
});

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("visibilitychange", () => document.hidden || update());
timer = setTimeout(update, EVERY_MS);
