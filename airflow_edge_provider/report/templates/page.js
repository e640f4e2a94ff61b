"use strict";
// The pages are whole without this. It fits them into Airflow's frame, and filters the matrix.

const frame = window.frameElement;
const outer = frame?.ownerDocument.defaultView;
// On its own page, Airflow copies the frame's address into the browser's. In a DAG's or a run's tab it does not.
const inTab = Boolean(outer) && !/\/plugin\/edgebench(\/|$)/.test(outer.location.pathname);

function followAirflowTheme() {
  const root = outer.document.documentElement;
  const follow = () => {
    document.documentElement.style.colorScheme = ["dark", "light"].find((name) => root.classList.contains(name)) ?? "";
  };
  follow();
  new MutationObserver(follow).observe(root, { attributeFilter: ["class"] });
}

// A reload makes Airflow build a new frame, and the browser cannot go back within one that is gone.
// So each page gets an entry in the outer window's history, and none in the frame's.
function useAirflowHistory() {
  const open = (event, address) => {
    event.preventDefault();
    if (address !== location.href) outer.history.pushState({ ...outer.history.state, edgebench: address }, "");
    location.replace(address);
  };
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const target = link?.getAttribute("href") ?? link?.getAttribute("xlink:href");
    const modified = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
    if (target && !modified && !link.hasAttribute("data-file")) open(event, new URL(target, location).href);
  });
  document.addEventListener("submit", (event) => {
    const address = new URL(event.target.action);
    address.search = new URLSearchParams(new FormData(event.target));
    open(event, address.href);
  });
  if (!inTab) return;
  const restore = () => {
    const address = outer.history.state?.edgebench ?? frame.src;
    if (address !== location.href) location.replace(address);
  };
  outer.addEventListener("popstate", restore);
  window.addEventListener("pagehide", () => outer.removeEventListener("popstate", restore));
  if (!frame.dataset.restored) {
    frame.dataset.restored = "yes";
    restore();
  }
}

function keepAddress(address) {
  const before = location.pathname + location.search;
  history.replaceState(null, "", address);
  if (inTab) {
    outer.history.replaceState({ ...outer.history.state, edgebench: location.href }, "");
  } else if (outer && (outer.location.pathname + outer.location.search).endsWith(before)) {
    outer.history.replaceState(outer.history.state, "", outer.location.pathname + location.search);
  }
}

// "Latest night" is another night tomorrow. A tab stays on the latest, since its address cannot be copied.
function nameTheNight() {
  const lasting = document.querySelector("link[rel=canonical]");
  if (lasting && !inTab && new URL(lasting.href).pathname !== location.pathname) {
    history.replaceState(null, "", lasting.href);
  }
}

function filterMatrix(text, onlyAttention) {
  const wanted = text.toLowerCase().split(/\s+/);
  for (const tile of document.querySelectorAll(".tile")) {
    const words = tile.dataset.cell.toLowerCase();
    tile.hidden = !wanted.every((word) => words.includes(word)) || (onlyAttention && !tile.matches(".error, .warning"));
  }
  const [head, ...rows] = document.querySelector(".matrix table").rows;
  const shows = (element) => element.querySelector(".tile:not([hidden])") !== null;
  for (const row of rows) row.hidden = !shows(row);
  for (let column = 1; column < head.cells.length; column++) {
    const empty = !rows.some((row) => shows(row.cells[column]));
    for (const row of [head, ...rows]) row.cells[column].hidden = empty;
  }
  head.hidden = !rows.some(shows);
  document.getElementById("no-match").hidden = !head.hidden;
}

function offerFilter() {
  const controls = document.querySelector(".narrowing");
  if (!controls) return;
  const search = document.getElementById("cell-search");
  const onlyAttention = document.getElementById("only-attention");
  const query = new URLSearchParams(location.search);
  search.value = query.get("cells") ?? "";
  onlyAttention.checked = query.has("attention");
  controls.hidden = false;
  controls.addEventListener("input", () => {
    filterMatrix(search.value, onlyAttention.checked);
    const address = new URL(location);
    for (const [name, value] of [["cells", search.value], ["attention", onlyAttention.checked && "1"]]) {
      if (value) address.searchParams.set(name, value);
      else address.searchParams.delete(name);
    }
    keepAddress(address);
  });
  filterMatrix(search.value, onlyAttention.checked);
}

document.addEventListener("DOMContentLoaded", offerFilter);
nameTheNight();
if (outer) {
  followAirflowTheme();
  if (outer.location.pathname.includes("/plugin/edgebench")) useAirflowHistory();
}
