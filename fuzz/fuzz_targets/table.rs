//! libFuzzer's entry to [`pinlane_fuzz::table`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(table);
