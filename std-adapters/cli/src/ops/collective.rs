//! The collectives that work on one vector, in place.

use anyhow::Result;
use pinlane::Rank;
use pinlane::pattern::{Plan, Ring, Tree};

use super::exercise::Exercise;
use super::relay::{Arrival, Relay};
use super::ring;
use super::series::{Salt, Series};
use super::vector::Vector;
use crate::session::Session;

const ROOT: Rank = Rank::new(0);

pub(super) struct Collective {
    route: Route,
    vector: Vector,
    /// What the vector holds before, unless this rank only receives.
    input: Option<Series>,
    /// What it must hold afterwards, unless this rank only contributes.
    result: Option<Series>,
}

enum Route {
    Ring(Box<Plan>),
    Relays(Vec<Relay>),
}

impl Collective {
    pub(super) fn ring_allreduce(session: &Session<'_>) -> Result<Self> {
        Ok(Self {
            route: Route::Ring(Box::new(Plan::ring_twice(&ring_of(session)?))),
            vector: Vector::new(session, session.settings.ranks as usize, ring::SPARES)?,
            input: Some(term_of(session.rank())),
            result: Some(sum_of_terms(session)),
        })
    }

    pub(super) fn tree_allreduce(session: &Session<'_>) -> Result<Self> {
        let tree = Tree::binary(session.rank(), session.settings.ranks)?;
        let relays = vec![
            Relay { plan: Plan::tree_up(&tree), arrival: Arrival::Add },
            Relay { plan: Plan::tree_down(&tree), arrival: Arrival::Replace },
        ];
        Self::relayed(session, relays, Some(term_of(session.rank())), Some(sum_of_terms(session)))
    }

    pub(super) fn broadcast(session: &Session<'_>) -> Result<Self> {
        let plan = Plan::pipeline_from(&ring_of(session)?, ROOT)?;
        let input = (session.rank() == ROOT).then_some(term_of(ROOT));
        // The checksum is to come from a rank that received the vector, if any did.
        let result = (session.rank() != ROOT || plan.is_empty()).then_some(term_of(ROOT));
        Self::relayed(session, vec![Relay { plan, arrival: Arrival::Replace }], input, result)
    }

    pub(super) fn reduce(session: &Session<'_>) -> Result<Self> {
        let plan = Plan::pipeline_to(&ring_of(session)?, ROOT)?;
        let input = Some(term_of(session.rank()));
        let result = (session.rank() == ROOT).then_some(sum_of_terms(session));
        Self::relayed(session, vec![Relay { plan, arrival: Arrival::Add }], input, result)
    }

    fn relayed(
        session: &Session<'_>,
        relays: Vec<Relay>,
        input: Option<Series>,
        result: Option<Series>,
    ) -> Result<Self> {
        let vector = Vector::new(session, 1, relays.iter().map(Relay::spares).max().unwrap_or(0))?;
        Ok(Self { route: Route::Relays(relays), vector, input, result })
    }
}

impl Exercise for Collective {
    fn fill(&mut self, session: &Session<'_>, _: Salt) -> Result<()> {
        self.vector.fill(session, self.input)
    }

    fn exchange(&mut self, session: &Session<'_>) -> Result<()> {
        match &self.route {
            Route::Ring(plan) => ring::allreduce(session, plan, &mut self.vector),
            Route::Relays(relays) => {
                relays.iter().try_for_each(|relay| relay.run(session, &mut self.vector))
            }
        }
    }

    fn check(&mut self, session: &Session<'_>, _: Salt) -> Result<Option<u64>> {
        self.result.map(|result| self.vector.check(session, result)).transpose()
    }
}

fn ring_of(session: &Session<'_>) -> Result<Ring<'static>> {
    Ok(Ring::in_rank_order(session.rank(), session.settings.ranks)?)
}

fn term_of(rank: Rank) -> Series {
    Series::new(u64::from(rank.get()) + 1)
}

fn sum_of_terms(session: &Session<'_>) -> Series {
    let ranks = u64::from(session.settings.ranks);
    Series::new(ranks * (ranks + 1) / 2)
}
