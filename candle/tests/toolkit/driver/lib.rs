//! Building this builds the simulated driver. The adapter cannot depend on that: it has cudarc load its
//! libraries, candle has cudarc link them, and one build cannot have both.
