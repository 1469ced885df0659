//! The ratios to reach: a peer's time divided by ours, in one run.

pub(crate) struct Target {
    pub(crate) case: &'static str,
    pub(crate) peer: &'static str,
    pub(crate) at_least: f64,
}

pub(crate) fn all() -> impl Iterator<Item = Target> {
    include_str!("../../targets.tsv").lines().skip(1).map(|line| {
        let fields: Vec<_> = line.split('\t').collect();
        let [case, peer, ratio] = fields[..] else { panic!("targets.tsv: `{line}` is not a row") };
        let at_least =
            ratio.parse().unwrap_or_else(|_| panic!("targets.tsv: `{ratio}` is no ratio"));
        Target { case, peer, at_least }
    })
}

pub(crate) fn find(case: &str, peer: &str) -> Option<f64> {
    all().find(|target| target.case == case && target.peer == peer).map(|target| target.at_least)
}
