//! The planner, checked from the point of view of a whole job.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use pinlane_core::Rank;
use pinlane_core::pattern::{PatternError, Plan, Ring, Tree};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const STEP: NonZeroU64 = NonZeroU64::new(100).unwrap();

type Link = (Rank, Rank);

/// The links of a job, once it is shown that both ends of each agree on it and on its steps.
fn matched_links(ranks: &[Rank], bytes: u64, plan: impl Fn(Rank) -> Plan) -> BTreeSet<Link> {
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for &rank in ranks {
        let plan = plan(rank);
        let steps = plan.steps(bytes, STEP).unwrap();
        sends.extend(plan.sends_to().iter().map(|&peer| ((rank, peer), steps)));
        receives.extend(plan.receives_from().iter().map(|&peer| ((peer, rank), steps)));
    }
    sends.sort();
    receives.sort();
    assert_eq!(sends, receives);
    assert!(sends.iter().all(|&((from, to), steps)| from != to && steps > 0));
    let links: BTreeSet<Link> = sends.iter().map(|&(link, _)| link).collect();
    assert_eq!(links.len(), sends.len(), "a link is planned twice");
    links
}

fn path(order: &[Rank]) -> BTreeSet<Link> {
    order.windows(2).map(|pair| (pair[0], pair[1])).collect()
}

fn reversed(links: &BTreeSet<Link>) -> BTreeSet<Link> {
    links.iter().map(|&(from, to)| (to, from)).collect()
}

/// The place of `rank` in the tree made of these links from child to parent.
fn place(rank: Rank, up: &BTreeSet<Link>) -> Tree {
    let parent = up.iter().find(|link| link.0 == rank).map(|link| link.1);
    let children: Vec<Rank> = up.iter().filter(|link| link.1 == rank).map(|link| link.0).collect();
    Tree::new(rank, parent, &children).unwrap()
}

fn numbered(ranks: u32) -> Vec<Rank> {
    (0..ranks).map(Rank::new).collect()
}

fn shuffled_ranks() -> impl Strategy<Value = Vec<Rank>> {
    (1..=20u32).prop_flat_map(|ranks| Just(numbered(ranks)).prop_shuffle())
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_send_on_a_ring_has_its_receive(
        order in shuffled_ranks(), root: Index, bytes in 0..5000u64,
    ) {
        let ring = |rank| Ring::new(rank, &order).unwrap();
        let mut circle = path(&order);
        if let [first, .., last] = order[..] {
            circle.insert((last, first));
        }
        assert_eq!(matched_links(&order, bytes, |rank| Plan::ring(&ring(rank))), circle);
        assert_eq!(matched_links(&order, bytes, |rank| Plan::ring_twice(&ring(rank))), circle);

        let mut line = order.clone();
        line.rotate_left(root.index(order.len()));
        let root = line[0];
        let from = |rank| Plan::pipeline_from(&ring(rank), root).unwrap();
        assert_eq!(matched_links(&order, bytes, from), path(&line));
        line.rotate_left(1);
        let to = |rank| Plan::pipeline_to(&ring(rank), root).unwrap();
        assert_eq!(matched_links(&order, bytes, to), path(&line));
    }

    #[test]
    fn every_send_on_a_tree_has_its_receive(
        order in shuffled_ranks(), parents: [Index; 20], bytes in 0..5000u64,
    ) {
        let up: BTreeSet<Link> =
            (1..order.len()).map(|at| (order[at], order[parents[at].index(at)])).collect();
        let down = reversed(&up);
        let links = |plan: fn(&Tree) -> Plan| {
            matched_links(&order, bytes, |rank| plan(&place(rank, &up)))
        };
        assert_eq!(links(Plan::tree_up), up);
        assert_eq!(links(Plan::tree_down), down);
        assert_eq!(links(Plan::tree_up_down), &up | &down);
    }

    #[test]
    fn every_send_on_a_network_tree_has_its_receive(
        order in shuffled_ranks(), chain_len in 1..6usize, bytes in 0..5000u64,
    ) {
        let network = Rank::new(order.len() as u32);
        let chains = order.chunks(chain_len).map(|chain| path(&[chain, &[network]].concat()));
        let up: BTreeSet<Link> = chains.flatten().collect();
        let all = [&order[..], &[network]].concat();
        let going_up = |rank| match place(rank, &up) {
            switch if rank == network => Plan::tree_up(&switch),
            chain => Plan::network_tree_up(&chain).unwrap(),
        };
        let going_down = |rank| match place(rank, &up) {
            switch if rank == network => Plan::tree_down(&switch),
            chain => Plan::network_tree_down(&chain).unwrap(),
        };
        assert_eq!(matched_links(&all, bytes, going_up), up);
        assert_eq!(matched_links(&all, bytes, going_down), reversed(&up));
    }
}

#[test]
fn the_distances_together_join_every_pair_once() {
    for ranks in 1..=12 {
        let mut pairs = BTreeSet::new();
        for distance in 0..ranks {
            let plan = |rank| Plan::point_to_point(rank, ranks, distance).unwrap();
            for (from, to) in matched_links(&numbered(ranks), 250, plan) {
                assert_eq!((from.get() + distance) % ranks, to.get());
                assert!(pairs.insert((from, to)));
            }
        }
        assert_eq!(pairs.len() as u32, ranks * (ranks - 1));
    }
}

#[test]
fn the_ready_made_ring_and_tree_span_the_job() {
    for ranks in 1..=40 {
        let all = numbered(ranks);
        for &rank in &all {
            let counted = Ring::in_rank_order(rank, ranks).unwrap();
            assert_eq!(Plan::ring(&counted), Plan::ring(&Ring::new(rank, &all).unwrap()));
        }
        let up = matched_links(&all, 1, |rank| Plan::tree_up(&Tree::binary(rank, ranks).unwrap()));
        assert_eq!(up.len() as u32, ranks - 1);
        assert!(up.iter().all(|(child, parent)| parent < child));
    }
}

#[test]
fn distance_zero_plans_nothing() {
    let plan = Plan::point_to_point(Rank::new(2), 4, 0).unwrap();
    assert!(plan.is_empty());
    assert_eq!(plan.steps(1000, STEP), Ok(0));
}

#[test]
fn steps_round_up_and_zero_bytes_is_one() {
    let ring = Ring::in_rank_order(Rank::new(1), 4).unwrap();
    let direct = Plan::point_to_point(Rank::new(1), 4, 1).unwrap();
    let steps = |plan: &Plan| [0, 1, 100, 101, 400, 401].map(|n| plan.steps(n, STEP).unwrap());
    assert_eq!(steps(&direct), [1, 1, 1, 2, 4, 5]);
    assert_eq!(steps(&Plan::ring(&ring)), [1, 3, 3, 3, 3, 6]);
    assert_eq!(steps(&Plan::ring_twice(&ring)), [1, 6, 6, 6, 6, 12]);
}

#[test]
fn the_largest_numbers_do_not_wrap() {
    let last = Rank::new(u32::MAX - 1);
    let plan = Plan::point_to_point(last, u32::MAX, u32::MAX - 1).unwrap();
    assert_eq!(plan.sends_to(), [Rank::new(u32::MAX - 2)]);
    assert_eq!(plan.receives_from(), [Rank::new(0)]);
    assert_eq!(plan.steps(u64::MAX, NonZeroU64::MIN), Ok(u64::MAX));
    assert_eq!(Tree::binary(last, u32::MAX).unwrap().children(), []);

    let twice = Plan::ring_twice(&Ring::in_rank_order(last, u32::MAX).unwrap());
    let refused = PatternError::TooManySteps { bytes: u64::MAX };
    assert_eq!(twice.steps(u64::MAX, NonZeroU64::MIN), Err(refused));
}

#[test]
fn the_widest_node_fits_in_a_plan_and_a_wider_one_is_refused() {
    let (rank, parent) = (Rank::new(100), Some(Rank::new(101)));
    let limit = Tree::MAX_CHILDREN;
    let children = numbered(limit as u32 + 1);
    let widest = Tree::new(rank, parent, &children[..limit]).unwrap();
    assert_eq!(Plan::tree_up_down(&widest).sends_to().len(), limit + 1);
    let refused = PatternError::TooManyChildren { children: limit + 1, limit };
    assert_eq!(Tree::new(rank, parent, &children), Err(refused));
}

#[test]
fn bad_shapes_are_refused_by_name() {
    use PatternError::*;
    let [a, b, c] = [0, 1, 2].map(Rank::new);
    assert_eq!(Ring::new(a, &[]).unwrap_err(), NotInRing(a));
    assert_eq!(Ring::new(a, &[a, b, a]).unwrap_err(), Repeated(a));
    assert_eq!(Ring::in_rank_order(a, 0).unwrap_err(), RankOutOfRange { rank: a, ranks: 0 });
    assert_eq!(Plan::pipeline_from(&Ring::new(a, &[a, b]).unwrap(), c), Err(NotInRing(c)));
    assert_eq!(Plan::pipeline_to(&Ring::in_rank_order(a, 2).unwrap(), c), Err(NotInRing(c)));
    assert_eq!(Plan::point_to_point(c, 2, 1), Err(RankOutOfRange { rank: c, ranks: 2 }));
    assert_eq!(Plan::point_to_point(a, 2, 2), Err(DistanceOutOfRange { distance: 2, ranks: 2 }));
    assert_eq!(Tree::new(a, Some(a), &[]), Err(Repeated(a)));
    assert_eq!(Tree::new(a, None, &[a]), Err(Repeated(a)));
    assert_eq!(Tree::new(a, Some(b), &[b]), Err(Repeated(b)));
    assert_eq!(Tree::new(a, None, &[c, c]), Err(Repeated(c)));
    let fork = Tree::new(a, None, &[b, c]).unwrap();
    assert_eq!(Plan::network_tree_up(&fork), Err(TooManyChildren { children: 2, limit: 1 }));
    assert_eq!(Plan::network_tree_down(&fork), Err(TooManyChildren { children: 2, limit: 1 }));
}
