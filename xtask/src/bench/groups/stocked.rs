//! Stores that stay open from round to round, so that a JVM warms up and a cache fills only once.

use std::collections::BTreeMap;
use std::fs;

use anyhow::Result;
use mqsilo_benches::{Figures, Request, Work};

use crate::bench::contender::{Contender, Session};
use crate::bench::rig::Rig;
use crate::bench::samples::Samples;

const JVM_WARM_UP_MILLIS: u64 = 2_500;
const READ_MILLIS: u64 = 500;
/// Enough to touch nearly every page of the largest store.
const WARM_UP_LOOKUPS: u64 = 1_000_000;

pub struct Stocked<'a> {
    rig: &'a Rig,
    sessions: BTreeMap<Contender, Session>,
}

impl<'a> Stocked<'a> {
    /// Gives each contender a store of the request's messages.
    pub fn loaded(rig: &'a Rig, contenders: &[Contender], request: &Request) -> Result<Self> {
        Self::start(rig, contenders, &request.with(Work::Load))
    }

    /// Has those contenders that run on a JVM do the request's work until it is compiled.
    pub fn warm(rig: &'a Rig, contenders: &[Contender], request: &Request) -> Result<Self> {
        let in_java = Vec::from_iter(contenders.iter().copied().filter(|contender| contender.is_java()));
        Self::start(rig, &in_java, &Request { millis: Some(rig.scaled(JVM_WARM_UP_MILLIS)), ..request.clone() })
    }

    /// Gives each contender a store, which `first` opens.
    pub fn start(rig: &'a Rig, contenders: &[Contender], first: &Request) -> Result<Self> {
        let mut sessions = BTreeMap::new();
        for &contender in contenders {
            let mut session = rig.start(contender)?;
            session.ask(&Request { dir: rig.path(contender), ..first.clone() })?;
            sessions.insert(contender, session);
        }
        Ok(Self { rig, sessions })
    }

    /// Writes to the contender's open store if it has one, and otherwise to a new one.
    pub fn write(&mut self, contender: Contender, request: &Request) -> Result<Figures> {
        if let Some(session) = self.sessions.get_mut(&contender) {
            return session.ask(request);
        }
        let figures = self.rig.start(contender)?.ask(request)?;
        fs::remove_dir_all(&request.dir)?;
        Ok(figures)
    }

    /// Measures reads or lookups, after an untimed run that maps the pages and warms the JVM.
    pub fn read(&mut self, contenders: &[Contender], request: &Request) -> Result<Samples<Contender>> {
        self.read_each(contenders, |contender| (contender, request.clone()))
    }

    /// Like [`Stocked::read`], where `ask` says who gets which request in each case.
    pub fn read_each<C: Copy + PartialEq>(
        &mut self,
        cases: &[C],
        ask: impl Fn(C) -> (Contender, Request),
    ) -> Result<Samples<C>> {
        let rig = self.rig;
        let mut run = |case, millis, lookups| {
            let (contender, request) = ask(case);
            let session = self.sessions.get_mut(&contender).expect("only loaded stores are read");
            session.ask(&Request { millis, lookups, ..request })
        };
        for &case in cases {
            run(case, None, rig.scaled(WARM_UP_LOOKUPS))?;
        }
        rig.interleave(cases, |case| run(case, Some(rig.scaled(READ_MILLIS)), u64::MAX >> 1))
    }
}
