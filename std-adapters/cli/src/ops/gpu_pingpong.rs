//! The round trips of `pingpong`, with the vectors on a GPU. They are filled and checked through the
//! host, which is not timed.

use std::ops::RangeInclusive;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Device, Registered};
use pinlane::transport::DeviceOp;

use super::gpu::Gpu;
use super::series::{Salt, Series};
use crate::control::Measurement;
use crate::session::{Pending, Session, step_tag};

type Vector = Registered<Device>;

pub(super) struct Pingpong<'a> {
    session: &'a Session<'a>,
    gpu: &'a Gpu,
    peer: Rank,
}

impl<'a> Pingpong<'a> {
    pub(super) fn measure(session: &'a Session<'a>, gpu: &'a Gpu) -> Result<Measurement> {
        let (rank, settings) = (session.rank().get(), session.settings);
        let game = Self { session, gpu, peer: Rank::new((rank ^ 1).min(settings.ranks - 1)) };
        let vectors = [gpu.buffer(settings.bytes)?, gpu.buffer(settings.bytes)?];
        let play = if rank % 2 == 0 { Self::ping } else { Self::echo };
        // The first trip makes the connection and pins the staging, so it is not timed.
        let (vectors, _) = play(&game, vectors, settings.iters..=settings.iters)?;
        session.finish_connecting()?;
        Ok(play(&game, vectors, 0..=settings.iters - 1)?.1)
    }

    fn ping(
        &self,
        [mut outgoing, mut incoming]: [Vector; 2],
        salts: RangeInclusive<u64>,
    ) -> Result<([Vector; 2], Measurement)> {
        let (mailbox, factor) = (self.session.mailbox, u64::from(self.session.rank().get()) + 1);
        let (mut on_host, mut measurement) = (vec![0; outgoing.len()], Measurement::default());
        for iterations_left in salts.rev() {
            let series = Series::salted(factor, Salt::new(iterations_left));
            series.fill_whole(mailbox, &mut on_host);
            outgoing.copy_in(0, &on_host)?;
            let start = Instant::now();
            let (sending, receiving) = (self.send(outgoing)?, self.receive(incoming)?);
            (outgoing, incoming) =
                (self.session.wait(sending)?.into_buffer(), self.received(receiving)?);
            measurement.timed += start.elapsed();
            mailbox.note_iteration();
            self.gpu.flush()?;
            incoming.copy_out(0, &mut on_host)?;
            measurement.checksum =
                Some(series.check_whole(mailbox, &on_host).context("the reply")?);
        }
        Ok(([outgoing, incoming], measurement))
    }

    fn echo(
        &self,
        [unused, mut message]: [Vector; 2],
        salts: RangeInclusive<u64>,
    ) -> Result<([Vector; 2], Measurement)> {
        for _ in salts {
            message = self.received(self.receive(message)?)?;
            message = self.session.wait(self.send(message)?)?.into_buffer();
            self.session.mailbox.note_iteration();
        }
        Ok(([unused, message], Measurement::default()))
    }

    fn send(&self, vector: Vector) -> Result<Pending<DeviceOp<Vector>>> {
        self.session.submit(
            "send to",
            self.peer,
            self.gpu.endpoint.send(self.peer, step_tag(0), vector),
        )
    }

    fn receive(&self, vector: Vector) -> Result<Pending<DeviceOp<Vector>>> {
        self.session
            .submit_receive(self.peer, self.gpu.endpoint.recv(self.peer, step_tag(0), vector))
    }

    fn received(&self, receiving: Pending<DeviceOp<Vector>>) -> Result<Vector> {
        let (op, peer) = (self.session.wait(receiving)?, self.peer);
        let (received, expected) = (op.received(), op.buffer().len());
        ensure!(received == expected, "rank {peer} sent {received} bytes in place of {expected}");
        Ok(op.into_buffer())
    }
}
