//! A rank's place in the job, as another launcher announces it.

use std::env;

use anyhow::Result;
use pinlane::Rank;

use crate::exit::{BadUsage, ensure_usage};
use crate::settings::MAX_RANKS;

struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// Set by the launcher itself, but not by someone who starts each rank by hand.
    job: &'static str,
}

/// Innermost first: torchrun and mpirun often run inside a Slurm job, and inherit its variables.
const LAUNCHERS: [Launcher; 5] = [
    Launcher { rank: "RANK", ranks: "WORLD_SIZE", job: "TORCHELASTIC_RUN_ID" },
    Launcher { rank: "OMPI_COMM_WORLD_RANK", ranks: "OMPI_COMM_WORLD_SIZE", job: "PMIX_NAMESPACE" },
    Launcher { rank: "PMI_RANK", ranks: "PMI_SIZE", job: "PMI_FD" },
    Launcher { rank: "SLURM_PROCID", ranks: "SLURM_STEP_NUM_TASKS", job: "SLURM_STEP_ID" },
    Launcher { rank: "SLURM_PROCID", ranks: "SLURM_NTASKS", job: "SLURM_STEP_ID" },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Place {
    pub rank: Rank,
    pub ranks: u32,
    /// Whether a launcher started the ranks. It merges their standard error, so one can speak for
    /// all, and it signals them all when it wants any to end.
    pub is_managed: bool,
}

impl Place {
    pub(crate) fn from_environment() -> Result<Self> {
        Self::from_variables(|name| Some(env::var_os(name)?.to_string_lossy().into_owned()))
    }

    fn from_variables(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let announced = || {
            let is_set = |name| get(name).is_some();
            LAUNCHERS.iter().filter(move |launcher| is_set(launcher.rank) && is_set(launcher.ranks))
        };
        let is_running = |launcher: &Launcher| get(launcher.job).is_some();
        // `srun --mpi=pmi2` sets the variables of MPICH's mpirun, and one more.
        let is_slurm = |launcher: &Launcher| {
            launcher.rank == "SLURM_PROCID"
                || launcher.rank == "PMI_RANK"
                    && get("PMI_JOBID").is_some()
                    && get("SLURM_STEP_ID").is_some()
        };
        // Some clusters preset RANK and WORLD_SIZE, so a launcher that is running beats them. Slurm
        // does not: a shell in one of its steps is where people start ranks by hand.
        let inner = announced().find(|launcher| is_running(launcher) && !is_slurm(launcher));
        let launcher = inner.or_else(|| announced().next()).ok_or_else(|| {
            let advice = "--rendezvous takes the rank and the number of ranks from the environment: \
                run it under mpirun, srun or torchrun, or set RANK and WORLD_SIZE";
            BadUsage(advice.to_owned())
        })?;

        let number = |name| {
            let text = get(name).unwrap_or_default();
            text.trim().parse().map_err(|_| BadUsage(format!("{name}={text:?} is not a number")))
        };
        let (rank, ranks): (u32, u32) = (number(launcher.rank)?, number(launcher.ranks)?);
        ensure_usage!(
            (1..=MAX_RANKS).contains(&ranks),
            "{}={ranks}, but the number of ranks must be from 1 to {MAX_RANKS}",
            launcher.ranks
        );
        ensure_usage!(
            rank < ranks,
            "{}={rank} is not below {}={ranks}",
            launcher.rank,
            launcher.ranks
        );
        Ok(Self { rank: Rank::new(rank), ranks, is_managed: is_running(launcher) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(variables: &str) -> Result<(u32, u32), String> {
        let get = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        let place = Place::from_variables(get).map_err(|error| error.to_string())?;
        Ok((place.rank.get(), place.ranks))
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let slurm = "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_STEP_ID=0";
        let mpirun = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=a";
        let torchrun = "RANK=5 WORLD_SIZE=6 TORCHELASTIC_RUN_ID=a";
        assert_eq!(place(slurm), Ok((0, 2)));
        assert_eq!(place(&format!("{slurm} {mpirun}")), Ok((3, 4)));
        assert_eq!(place(&format!("{slurm} {torchrun}")), Ok((5, 6)));
        assert_eq!(place(&format!("RANK=0 WORLD_SIZE=1 {mpirun}")), Ok((3, 4)));
    }

    #[test]
    fn rank_beats_slurms_variables_but_not_an_mpirun() {
        let step = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=0";
        let pmi2 = "PMI_RANK=0 PMI_SIZE=1 PMI_FD=9 PMI_JOBID=7.0";
        let by_hand = format!("{step} RANK=1 WORLD_SIZE=2");
        assert_eq!(place(&by_hand), Ok((1, 2)));
        assert_eq!(place(&format!("{by_hand} {pmi2}")), Ok((1, 2)));
        assert_eq!(place(&format!("{step} {pmi2}")), Ok((0, 1)));
        for mpirun in [
            "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=a",
            "PMI_RANK=3 PMI_SIZE=4 PMI_FD=9",
        ] {
            assert_eq!(place(&format!("{by_hand} {mpirun}")), Ok((3, 4)));
        }
    }

    #[test]
    fn a_bad_place_names_its_variable() {
        for (variables, expected) in [
            ("RANK=0", "set RANK and WORLD_SIZE"),
            ("RANK=x WORLD_SIZE=2", "RANK=\"x\" is not a number"),
            ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE=0, but"),
            ("PMI_RANK=2 PMI_SIZE=2", "PMI_RANK=2 is not below PMI_SIZE=2"),
        ] {
            let message = place(variables).unwrap_err();
            assert!(message.contains(expected), "{message}");
        }
    }
}
