"""Running code that a model wrote, in bubblewrap or in WebAssembly, and never bare."""
