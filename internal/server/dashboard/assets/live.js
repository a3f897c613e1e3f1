// @ts-check
// Updates countdowns, refreshes the page and implements the copy buttons. Pages also work without this script.

const refreshIntervalMs = 30_000;

/** @returns {HTMLElement} */
const getMainElement = () => /** @type {HTMLElement} */ (document.querySelector("main"));

/** The server's clock minus the browser's clock, in milliseconds. */
let clockSkewMs = Number(getMainElement().dataset.now) - Date.now();

/**
 * @param {number} remainingMs
 * @returns {string}
 */
function formatCountdown(remainingMs) {
  if (remainingMs <= 0) return "due";
  const days = Math.floor(remainingMs / 86_400_000);
  return (days ? `${days}d ` : "") + new Date(remainingMs).toISOString().slice(11, 19);
}

/** @returns {void} */
function updateCountdowns() {
  for (const time of document.querySelectorAll("time[data-countdown]")) {
    time.textContent = formatCountdown(Date.parse(time.getAttribute("datetime") ?? "") - Date.now() - clockSkewMs);
  }
}

/** @returns {boolean} whether replacing the content would discard the user's typed text or selection */
function isUserInteracting() {
  const field = document.activeElement;
  const isEdited = field instanceof HTMLSelectElement || (field instanceof HTMLInputElement && field.value !== field.defaultValue);
  const typing = isEdited && getMainElement().contains(field);
  return typing || getSelection()?.type === "Range";
}

/**
 * @param {Element} element
 * @returns {string} a key that is equal for the same control in the refreshed page
 */
const getControlKey = (element) =>
  [element.tagName, element.getAttribute("href"), element.getAttribute("name"), element.closest(".command")?.firstChild?.textContent, element.closest("details")?.id].join();

/** @returns {HTMLElement[]} the focusable elements of the content, and the content itself */
const listControls = () => [getMainElement(), ...getMainElement().querySelectorAll("a[href], button, input:not([type=hidden]), select, summary")].filter((e) => e instanceof HTMLElement);

/** @returns {() => void} a function that moves the focus to the counterpart of the focused control */
function saveFocus() {
  const focused = /** @type {HTMLElement} */ (document.activeElement);
  const index = listControls().indexOf(focused);
  if (index < 0) return () => {};
  const key = getControlKey(focused);
  const listMatches = () => listControls().filter((control) => getControlKey(control) === key);
  const occurrence = listMatches().indexOf(focused);
  return () => (listMatches()[occurrence] ?? listMatches()[0] ?? getMainElement()).focus({ preventScroll: true });
}

/** @returns {Promise<void>} */
async function refreshPage() {
  if (document.hidden || document.querySelector("[data-static]")) return;
  /** @type {HTMLElement | null} */
  let newMain = null;
  try {
    // fetch rejects a URL that contains credentials, which location.href may.
    const response = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(refreshIntervalMs) });
    if (response.ok) newMain = new DOMParser().parseFromString(await response.text(), "text/html").querySelector("main[data-now]");
  } catch {
    // newMain stays null, which shows the #stale banner.
  }
  document.getElementById("stale")?.toggleAttribute("hidden", newMain !== null);
  if (!newMain || isUserInteracting()) return;
  const openIds = [...getMainElement().querySelectorAll("details[open]")].map((details) => details.id);
  clockSkewMs = Number(newMain.dataset.now) - Date.now();
  const restoreFocus = saveFocus();
  getMainElement().replaceWith(newMain);
  for (const id of openIds) document.getElementById(id)?.setAttribute("open", "");
  restoreFocus();
}

/**
 * @param {MouseEvent} event
 * @returns {Promise<void>}
 */
async function copyCommand({ target }) {
  const code = target instanceof HTMLButtonElement && target.closest(".command")?.querySelector("code");
  if (!code) return;
  try {
    await navigator.clipboard.writeText(code.textContent ?? "");
    target.textContent = "Copied";
  } catch {
    // The Clipboard API is unavailable over plain HTTP, except on localhost.
    getSelection()?.selectAllChildren(code);
    target.textContent = "Selected";
  }
  setTimeout(() => (target.textContent = "Copy"), 2000);
}

setInterval(updateCountdowns, 1000);
setInterval(refreshPage, refreshIntervalMs);
document.addEventListener("visibilitychange", refreshPage);
document.addEventListener("click", copyCommand);
