//! A region's registrations, which can be added to while ops read them.

use std::iter;
use std::sync::{Arc, Mutex, OnceLock};

use crate::domain::{Domain, DomainError, DomainInfo, Registration};
use crate::lock::lock;
use crate::memory::Span;

#[derive(Debug)]
pub(super) struct Binding {
    pub(super) domain: Arc<dyn Domain>,
    pub(super) registration: Registration,
}

#[derive(Debug, Default)]
pub(super) struct Bindings {
    /// Those made before the region was shared.
    first: Vec<Binding>,
    later: OnceLock<Box<Later>>,
    /// Held while one is added, so that a domain is asked once.
    adding: Mutex<()>,
}

#[derive(Debug)]
struct Later {
    binding: Binding,
    next: OnceLock<Box<Later>>,
}

impl Bindings {
    /// The registration with the domain that lives at this address. Wait-free.
    #[inline]
    pub(super) fn find(&self, domain: usize) -> Option<&Registration> {
        let is_wanted = |binding: &&Binding| Arc::as_ptr(&binding.domain).addr() == domain;
        let later = || self.later().map(|later| &later.binding).find(is_wanted);
        self.first.iter().find(is_wanted).or_else(later).map(|binding| &binding.registration)
    }

    fn later(&self) -> impl Iterator<Item = &Later> {
        iter::successors(self.later.get(), |later| later.next.get()).map(|later| &**later)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Binding> {
        self.first.iter().chain(self.later().map(|later| &later.binding))
    }

    pub(super) fn push(&mut self, binding: Binding) {
        self.first.push(binding);
    }

    /// Adds what `register` makes, unless `domain` is here already.
    pub(super) fn add(
        &self,
        domain: &Arc<dyn Domain>,
        register: impl FnOnce() -> Result<Binding, DomainError>,
    ) -> Result<(), DomainError> {
        let _turn = lock(&self.adding);
        if self.find(Arc::as_ptr(domain).addr()).is_none() {
            let new = Box::new(Later { binding: register()?, next: OnceLock::new() });
            self.later().last().map_or(&self.later, |last| &last.next).get_or_init(|| new);
        }
        Ok(())
    }

    /// All of them, in the order in which they were made.
    pub(super) fn into_vec(self) -> Vec<Binding> {
        let (mut all, mut next) = (self.first, self.later.into_inner());
        while let Some(later) = next {
            all.push(later.binding);
            next = later.next.into_inner();
        }
        all
    }
}

/// Refuses a span that the domain has said it cannot register.
pub(super) fn check_fit(info: &DomainInfo, span: Span) -> Result<(), DomainError> {
    let request = if !info.memory_kinds.contains(span.kind().into()) {
        format!("registering {}", span.kind())
    } else if span.len() > info.max_registration_len {
        format!("registering more than {} bytes at once", info.max_registration_len)
    } else {
        return Ok(());
    };
    Err(DomainError::Unsupported { domain: info.name.clone(), request })
}
