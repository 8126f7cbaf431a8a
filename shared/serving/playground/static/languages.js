// Languages by name, and the choices that the model offers.
import { config } from "./dom.js";

const names = new Intl.DisplayNames("en", { type: "language", fallback: "none" });
const UNKNOWN_TO_CHROMIUM = { ba: "Bashkir", bo: "Tibetan" };

// MMS has codes such as "urd-script_arabic", on which `Intl` throws.
export function languageName(code) {
  const [language] = code.match(/^[a-z]{2,3}\b/) ?? [];
  return (language && names.of(language)) ?? UNKNOWN_TO_CHROMIUM[code] ?? code;
}

// Pairs of a label and a value. The first is the model's default, for which nothing is sent.
export function languageChoices() {
  const usual = config.defaultLanguage;
  const others = config.languages.filter((code) => code !== usual).map((code) => [languageName(code), code]);
  others.sort(([a], [b]) => a.localeCompare(b));
  const expected = config.expectedLanguage;
  if (!usual && !expected) return [["Detect it", ""], ...others];
  const first = usual ? languageName(usual) : `Mostly ${languageName(expected)}`;
  return [[first, ""], ...(config.detects ? [["Detect it", "auto"]] : []), ...others];
}
