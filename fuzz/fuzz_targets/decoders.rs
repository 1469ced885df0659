//! libFuzzer's entry to [`pinlane_fuzz::decoders`].

#![cfg_attr(fuzzing, no_main)]

pinlane_fuzz::target!(decoders);
