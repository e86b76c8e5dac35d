import js from "../target/lint/node_modules/@eslint/js/src/index.js";

// The type checker knows the browser's names.
export default [js.configs.recommended, { rules: { "no-undef": "off" } }];
