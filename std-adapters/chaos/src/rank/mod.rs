//! One rank of a round: it runs its ends of the streams, and checks every outcome and byte.

mod accesses;
pub(crate) mod crash;
pub(crate) mod flight;
mod flow;
mod messages;
mod pages;
mod setup;

use std::fmt::Write;
use std::sync::mpsc::{self, TryRecvError};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use pinlane::Rank;
use pinlane::domain::{Libfabric, LibfabricOptions};
use pinlane::progress::{Engine, Handle, Report as Stuck};

use self::flow::{Flow, Tools};
use crate::children::PATIENCE;
use crate::plan::{Closing, Fault, Plan};
use crate::protocol::{self, Milestone, Order, Report};

/// For what is expected to time out.
const BRIEFLY: Duration = Duration::from_millis(100);
const HEARTBEAT: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_micros(50);

pub(crate) fn run(seed: u64, me: Rank) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    crash::report_crashes()?;
    let (sender, orders) = mpsc::channel();
    protocol::listen(io::stdin(), move |order| _ = order.map(|order| sender.send(order)));
    let plan = Plan::new(seed, Libfabric::version(&LibfabricOptions::new())?);
    let mut member = None;
    let outcome = setup::join(plan, me, orders).and_then(|joined| member.insert(joined).serve());
    if let Err(error) = outcome {
        report(&Report::Failed(format!("{error:#}")))?;
        // Leaving would make the others fail too, and hide the cause. The supervisor ends us all.
        thread::sleep(PATIENCE);
        return Err(error);
    }
    Ok(())
}

pub(crate) fn report(report: &Report) -> io::Result<()> {
    protocol::write(io::stdout().lock(), report)
}

struct Member {
    plan: Plan,
    me: Rank,
    orders: mpsc::Receiver<Order>,
    reached: Milestone,
    is_started: bool,
    flows: Vec<Box<dyn Flow>>,
    tools: Tools,
    handle: Handle,
    /// `None` once it has been stopped.
    engine: Option<Engine>,
}

impl Member {
    fn serve(&mut self) -> Result<()> {
        self.reach(Milestone::Connected)?;
        let mut last_beat = Instant::now();
        loop {
            match self.orders.try_recv() {
                Ok(Order::Exit) => return self.stop_engine(),
                Ok(order) => self.obey(order)?,
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => bail!("the supervisor has gone"),
            }
            let (has_polled, mut has_moved) = (self.handle.poll(), false);
            if self.is_started && self.reached < Milestone::Resolved {
                for flow in &mut self.flows {
                    has_moved |=
                        flow.step(&mut self.tools).with_context(|| flow.stream().to_string())?;
                }
                self.note_progress()?;
            }
            if has_moved && last_beat.elapsed() > HEARTBEAT {
                last_beat = Instant::now();
                report(&Report::Busy)?;
            }
            if !has_polled && !has_moved {
                thread::sleep(NAP);
            }
        }
    }

    fn obey(&mut self, order: Order) -> Result<()> {
        match order {
            Order::Start => self.is_started = true,
            Order::Resume => {
                self.tools.resumed = true;
                match self.plan.fault {
                    Fault::Close(how) if self.me == self.plan.victim => self.close(how)?,
                    Fault::CloseAll(how) => self.close(how)?,
                    _ => {}
                }
            }
            // A rank that has closed cancels nothing: closing must have resolved its ops.
            Order::GiveUp if self.tools.links.is_none() => {}
            Order::GiveUp => {
                for flow in self.flows.iter_mut().filter(|flow| self.plan.may_fail(flow.stream())) {
                    flow.halt();
                    flow.cancel_all();
                }
            }
            Order::Conclude => self.conclude()?,
            Order::Explain => report(&Report::Explanation(self.explain()?))?,
            Order::Connect(_) | Order::Exit => bail!("{order:?} is out of turn"),
        }
        Ok(())
    }

    fn reach(&mut self, milestone: Milestone) -> io::Result<()> {
        self.reached = milestone;
        report(&Report::Reached(milestone))
    }

    fn note_progress(&mut self) -> Result<()> {
        let Plan { victim, onset, ref streams, .. } = self.plan;
        if self.me == victim && self.reached < Milestone::Onset {
            let ours = streams.iter().filter(|stream| stream.from == victim);
            let early: u32 = ours.map(|stream| stream.count / 2).sum();
            if self.flows.iter().map(|flow| flow.ended()).sum::<u32>() >= early * onset / 100 {
                self.reach(Milestone::Onset)?;
                if self.plan.is_harmed_between_polls() {
                    // The engine is inline, so the signal finds this process outside libfabric.
                    self.obey(self.orders.recv()?)?;
                }
            }
        }
        if !self.tools.resumed {
            return Ok(());
        }
        let mut unfinished = self.flows.iter().filter(|flow| !flow.is_done()).peekable();
        if unfinished.peek().is_none() {
            self.flows.iter().try_for_each(|flow| report(&Report::Log(flow.log())))?;
            self.reach(Milestone::Resolved)?;
        } else if self.reached < Milestone::SurvivorsServed
            && unfinished.all(|flow| [flow.stream().from, flow.stream().to].contains(&victim))
        {
            self.reach(Milestone::SurvivorsServed)?;
        }
        Ok(())
    }

    /// Closes with transfers under way.
    fn close(&mut self, how: Closing) -> Result<()> {
        self.flows.iter_mut().for_each(|flow| flow.halt());
        let links = self.tools.links.take();
        match how {
            Closing::DropEndpoint => {}
            Closing::DropEngine => self.engine = None,
            Closing::ShutDownEngine => self.stop_engine()?,
        }
        drop(links);
        Ok(())
    }

    fn is_whole(&self) -> bool {
        !self.plan.loses_a_rank()
    }

    fn conclude(&mut self) -> Result<()> {
        let window = self.tools.links.as_mut().and_then(|links| links.window.take());
        if self.is_whole() {
            if let Some(window) = window {
                // The first reports an op that was cancelled, if there was one.
                let _ = window.fence();
                window.fence().context("the second fence")?;
                window.close().context("closing the window")?;
            }
            self.handle.drain(PATIENCE / 2).context("draining with every rank alive")?;
        } else if let Some(mut window) = window {
            window.set_timeout(BRIEFLY);
            ensure!(window.close().is_err(), "a window closed without one of its ranks");
        }
        Ok(self.reach(Milestone::Concluded)?)
    }

    fn stop_engine(&mut self) -> Result<()> {
        match self.engine.take().map(|engine| engine.shutdown(Duration::ZERO)) {
            // Ops for a rank that has gone may be stuck, but the engine may not.
            Some(Err(stuck @ Stuck { blocked_in, .. }))
                if blocked_in.is_some() || self.is_whole() =>
            {
                Err(stuck).context("shutting down")
            }
            _ => Ok(()),
        }
    }

    fn explain(&self) -> Result<String> {
        let mut text = String::new();
        for flow in self.flows.iter().filter(|flow| !flow.is_done()) {
            write!(text, "\n{} waits for {}", flow.stream(), flow.waiting_for())?;
        }
        match self.handle.snapshot(Duration::from_secs(1)) {
            Ok(snapshot) => {
                let (ops, retained) = (snapshot.ops().count(), snapshot.retained.len());
                write!(text, "\nthe engine has {ops} ops, of which {retained} are retained")?;
            }
            Err(error) => write!(text, "\nthe engine is blocked: {error}")?,
        }
        Ok(text)
    }
}
