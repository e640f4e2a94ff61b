"use strict";
// The pages are whole without this. It follows Airflow's light or dark mode, and filters the matrix.

function followAirflowTheme() {
  const outer = window.frameElement?.ownerDocument.documentElement;
  if (!outer) return;
  const follow = () => {
    document.documentElement.style.colorScheme = ["dark", "light"].find((name) => outer.classList.contains(name)) ?? "";
  };
  follow();
  new MutationObserver(follow).observe(outer, { attributeFilter: ["class"] });
}

function filterMatrix() {
  const wanted = document.getElementById("cell-search").value.toLowerCase().split(/\s+/);
  const onlyAttention = document.getElementById("only-attention").checked;
  for (const tile of document.querySelectorAll(".tile")) {
    const text = tile.dataset.cell.toLowerCase();
    tile.hidden = !wanted.every((word) => text.includes(word)) || (onlyAttention && !tile.matches(".error, .warning"));
  }
  const [head, ...rows] = document.querySelector(".matrix table").rows;
  const shows = (element) => element.querySelector(".tile:not([hidden])") !== null;
  for (const row of rows) row.hidden = !shows(row);
  for (let column = 1; column < head.cells.length; column++) {
    const empty = !rows.some((row) => shows(row.cells[column]));
    for (const row of [head, ...rows]) row.cells[column].hidden = empty;
  }
}

followAirflowTheme();
window.addEventListener("pageshow", () => {
  const controls = document.querySelector(".narrowing");
  if (!controls) return;
  controls.hidden = false;
  controls.addEventListener("input", filterMatrix);
  filterMatrix();
});
