// Number inputs that follow the daemon except while the user is editing them.

import { getElement } from "./display.js";

const editedInputs = new Set();

/**
 * Calls `commit` with the numbers of all `ids` when one of them changes. If it returns false, the
 * inputs keep their text, marked invalid, until a later commit or Escape.
 * Returns a function that discards the edits.
 */
export function bindNumbers(ids, commit) {
  const inputs = ids.map(getElement);
  const setInvalid = (isInvalid) => {
    for (const input of inputs) {
      editedInputs.delete(input);
      input.ariaInvalid = String(isInvalid);
    }
  };
  for (const input of inputs) {
    input.oninput = () => editedInputs.add(input);
    input.onblur = () => editedInputs.delete(input);
    input.onkeydown = ({ key }) => {
      if (key === "Escape") setInvalid(false);
    };
    input.onchange = () => {
      const numbers = inputs.map(({ valueAsNumber }) => valueAsNumber);
      setInvalid(numbers.every(Number.isFinite) && commit(...numbers) === false);
    };
  }
  return () => setInvalid(false);
}

export const isInvalid = (id) => getElement(id).ariaInvalid === "true";

export function setNumber(id, value) {
  const input = getElement(id);
  const text = String(value ?? "");
  if (!editedInputs.has(input) && !isInvalid(id) && input.value !== text) input.value = text;
}
