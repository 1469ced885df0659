//! The staging allocator against a list of live ranges, with a registration that can fail.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex};

use arbitrary::{Result, Unstructured};
use pinlane::buffer::{Block, Buffer, Staging, StagingError};
use pinlane::domain::{Access, Domain, DomainError, DomainInfo, Registration};
use pinlane::memory::{Span, page_size};

const MAX_STEPS: usize = 300;

/// Runs the operations that `data` describes, and panics where the reference disagrees.
pub fn run(data: &[u8]) {
    // Running out of bytes just ends the sequence.
    let _ = drive(&mut Unstructured::new(data));
}

/// Knows which segments are registered.
struct Registry {
    info: DomainInfo,
    state: Mutex<Segments>,
}

#[derive(Clone, Default)]
struct Segments {
    /// Lengths by address.
    spans: BTreeMap<usize, usize>,
    refusing: bool,
    peak: usize,
}

impl Segments {
    fn bytes(&self) -> usize {
        self.spans.values().sum()
    }
}

// SAFETY: it never touches the memory.
unsafe impl Domain for Registry {
    fn info(&self) -> &DomainInfo {
        &self.info
    }

    unsafe fn register(&self, span: Span, _: Access) -> Result<Registration, DomainError> {
        let mut state = self.state.lock().unwrap();
        if state.refusing {
            return Err(DomainError::Unsupported { domain: "fuzz".into(), request: "it".into() });
        }
        assert_eq!((span.address().addr() | span.len()) % page_size(), 0);
        assert_eq!(state.spans.insert(span.address().addr(), span.len()), None);
        state.peak = state.peak.max(state.bytes());
        Ok(Registration::new(ptr::null_mut()))
    }

    unsafe fn deregister(&self, span: Span, _: &Registration) -> Result<(), DomainError> {
        let registered = self.state.lock().unwrap().spans.remove(&span.address().addr());
        assert_eq!(registered, Some(span.len()));
        Ok(())
    }
}

struct Model {
    registry: Arc<Registry>,
    max_bytes: usize,
    /// By address.
    blocks: BTreeMap<usize, Block>,
}

impl Model {
    fn segments(&self) -> Segments {
        self.registry.state.lock().unwrap().clone()
    }

    /// The bytes of the segments that hold a live block, each of which must be registered.
    fn occupied_bytes(&self) -> usize {
        let spans = self.segments().spans;
        let bases = self.blocks.values().map(|block| block.region().address().addr());
        bases.map(|base| (base, spans[&base])).collect::<BTreeMap<_, _>>().values().sum()
    }

    fn take(&mut self, staging: &Staging, len: usize, align: usize) {
        let before = self.segments();
        match staging.take_aligned(len, align) {
            Ok(block) => {
                let start = block.address().addr();
                assert_eq!((block.len(), start % align), (len, 0));
                assert!(block.range().end <= block.region().len());
                if let Some((&other, block)) = self.blocks.range(..start + len.max(1)).next_back() {
                    assert!(other + block.len().max(1) <= start, "two blocks overlap");
                }
                self.blocks.insert(start, block);
            }
            Err(StagingError::TooLarge { .. }) => assert!(len > self.max_bytes),
            Err(StagingError::AtCap { .. }) => {
                let needed = len.max(1).next_multiple_of(page_size());
                assert!(self.occupied_bytes() + needed > self.max_bytes, "there was room");
                assert_eq!(self.segments().spans, before.spans);
            }
            Err(StagingError::Registration { .. }) => assert!(before.refusing),
            Err(error) => panic!("{error}"),
        }
    }

    fn free(&mut self, nth: usize) {
        let address = self.blocks.keys().nth(nth % self.blocks.len().max(1)).copied();
        drop(address.and_then(|address| self.blocks.remove(&address)));
    }
}

fn drive(input: &mut Unstructured) -> Result<()> {
    let segment_size = input.int_in_range(1..=64)? * page_size();
    let max_bytes = (input.int_in_range(1..=8)? << input.int_in_range(0..=10)?) * page_size();
    let registry = Arc::new(Registry { info: DomainInfo::new("fuzz"), state: Mutex::default() });
    let builder = Staging::builder().segment_size(segment_size).max_bytes(max_bytes);
    let staging = builder.domain(registry.clone()).build().unwrap();
    let mut model = Model { registry, max_bytes, blocks: BTreeMap::new() };

    for _ in 0..MAX_STEPS.min(input.len() / 3) {
        match input.int_in_range(0..=31)? {
            0 => {
                let before = model.segments().bytes();
                assert_eq!(staging.trim(), before - model.occupied_bytes());
            }
            1 => model.registry.state.lock().unwrap().refusing = input.ratio(1, 3)?,
            2..=13 => model.free(input.arbitrary::<u8>()?.into()),
            kind => {
                let most = 1 << input.int_in_range(0..=if kind == 14 { 23 } else { 16 })?;
                let align = 1 << input.int_in_range(0..=if kind > 27 { 18 } else { 0 })?;
                model.take(&staging, input.int_in_range(0..=most)?, align);
            }
        }
        let (stats, segments) = (staging.stats(), model.segments());
        assert_eq!(
            (stats.reserved_bytes, stats.segments),
            (segments.bytes(), segments.spans.len())
        );
        assert_eq!(stats.live_bytes, model.blocks.values().map(Buffer::len).sum::<usize>());
        assert!(segments.peak <= max_bytes);
    }

    drop(staging);
    while model.segments().bytes() > 0 {
        assert_eq!(model.segments().bytes(), model.occupied_bytes());
        model.blocks.pop_first();
    }
    assert!(model.blocks.is_empty());
    Ok(())
}
