"use strict";
// The pages are whole without this. It fits them into Airflow's frame, and filters the matrix.

const frame = window.frameElement;
const outer = frame?.ownerDocument.defaultView;
// On its own page, Airflow copies the frame's address into the browser's. In a DAG's or a run's tab it does not.
const ownPage = outer?.location.pathname.match(/^.*?\/plugin\/edgebench(?=\/|$)/)?.[0];
const inTab = Boolean(outer) && !ownPage;
const FILTERS = ["cells", "attention"];

function followAirflowTheme() {
  const root = outer.document.documentElement;
  const follow = () => {
    document.documentElement.style.colorScheme = ["dark", "light"].find((name) => root.classList.contains(name)) ?? "";
  };
  follow();
  new MutationObserver(follow).observe(root, { attributeFilter: ["class"] });
}

// The browser restores the outer window's place, but not the frame's. So the entry in its history holds it.
function savePlace() {
  const edgebenchPlace = {
    page: location.pathname,
    open: [...document.querySelectorAll("details")].map((details) => details.open),
    scrolled: scrollers().map((box) => [box.scrollLeft, box.scrollTop]),
  };
  outer.history.replaceState({ ...outer.history.state, edgebenchPlace }, "");
}

function restorePlace() {
  const place = outer.history.state?.edgebenchPlace;
  if (place?.page !== location.pathname) return;
  document.querySelectorAll("details").forEach((details, index) => (details.open = place.open[index]));
  scrollers().forEach((box, index) => box.scrollTo(...(place.scrolled[index] ?? [0, 0])));
}

function scrollers() {
  return [document.scrollingElement, ...document.querySelectorAll(".scroll")];
}

// Edgebench in Airflow's sidebar changes the browser's address, and leaves the frame as it is.
function followSidebar() {
  const follow = (event) => {
    if (!isPlainClick(event) || event.target.closest("a")?.pathname !== ownPage) return;
    savePlace();
    location.replace(document.querySelector("[data-home]").dataset.home);
  };
  outer.document.addEventListener("click", follow, true);
  window.addEventListener("pagehide", () => outer.document.removeEventListener("click", follow, true));
  if (outer.location.pathname === ownPage) keepAddress(location.href);
}

function isPlainClick(event) {
  return !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
}

// A reload makes Airflow build a new frame, and the browser cannot go back within one that is gone.
// So each page gets an entry in the outer window's history, and none in the frame's.
function useAirflowHistory() {
  const open = (event, address) => {
    event.preventDefault();
    if (address !== location.href) {
      savePlace();
      outer.history.pushState({ ...outer.history.state, edgebench: address, edgebenchPlace: null }, "");
    }
    location.replace(address);
  };
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const target = link?.getAttribute("href") ?? link?.getAttribute("xlink:href");
    if (target && isPlainClick(event) && !link.hasAttribute("data-file")) open(event, new URL(target, location).href);
  });
  document.addEventListener("submit", (event) => {
    const address = new URL(event.target.action);
    address.search = new URLSearchParams(new FormData(event.target));
    open(event, address.href);
  });
  document.addEventListener("DOMContentLoaded", restorePlace);
  if (!inTab) return followSidebar();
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
  history.replaceState(null, "", address);
  if (inTab) {
    outer.history.replaceState({ ...outer.history.state, edgebench: location.href }, "");
  } else if (ownPage) {
    outer.history.replaceState(outer.history.state, "", ownPage + location.pathname + location.search);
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
    rememberFilter();
  });
  filterMatrix(search.value, onlyAttention.checked);
  rememberFilter();
}

function rememberFilter() {
  const lasting = document.querySelector("link[rel=canonical]");
  const filter = [...new URLSearchParams(location.search)].filter(([name]) => FILTERS.includes(name));
  if (lasting) sessionStorage.setItem(new URL(lasting.href).pathname, new URLSearchParams(filter));
}

function leadBackToFilter() {
  const link = document.querySelector("a[data-night]");
  if (!link) return;
  const filter = new URLSearchParams(sessionStorage.getItem(link.pathname) ?? "");
  link.search = new URLSearchParams([...new URLSearchParams(link.search), ...filter]);
}

document.addEventListener("DOMContentLoaded", offerFilter);
document.addEventListener("DOMContentLoaded", leadBackToFilter);
nameTheNight();
if (outer) {
  followAirflowTheme();
  if (outer.location.pathname.includes("/plugin/edgebench")) useAirflowHistory();
}
