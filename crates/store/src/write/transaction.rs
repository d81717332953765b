//! The builder of a transaction.

use std::ops::Range;
use std::sync::Arc;

use crate::change::{Change, Condition, Durability, Handle, Move, MoveRule, Receipts, Write, WriteKind};
use crate::groups::links::{Reached, ReaderLink};
use crate::{Error, ErrorKind, Group, Message, PhysicalOffset, QueueOffset, Reader, Receipt, ResetTo, Result};

/// A set of messages for any topics, and of new positions for consumer groups, that take effect all together or not at
/// all, and only if the transaction's conditions hold.
///
/// No reader sees a part of a transaction, and no crash leaves a part of one. If a power cut loses anything that was
/// appended before a transaction, the transaction is lost too, so its results never survive without the messages that
/// they were computed from. Nothing happens, and no lock is held, until the commit.
///
/// ```
/// use mqsilo::Message;
///
/// # let dir = tempfile::tempdir()?;
/// # let store = mqsilo::Store::open(dir.path())?;
/// # store.append(Message::new("orders", "42.00 EUR"))?;
/// let billing = store.group("billing")?;
/// let mut orders = billing.read_topic("orders");
/// while let Some(order) = orders.next().transpose()? {
///     store.transaction().append(Message::new("invoices", order.body())).advance(&billing, &orders).commit()?;
/// }
/// assert_eq!((billing.lag("orders")?, store.read_topic("invoices").count()), (0, 1));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a transaction does nothing until it is committed"]
pub struct Transaction<'a> {
    /// The store, or the first error of a builder method, which the commit then returns.
    store: Result<&'a Handle>,
    messages: Vec<Message<'a>>,
    conditions: Vec<Condition<'a>>,
    on_behalf_of: Option<&'a str>,
    moves: Vec<Move>,
    /// One element for each reader that was passed to `advance`: the reader's record of the positions that it has
    /// committed to the group, and the new positions to put in that record if this transaction succeeds.
    readers: Vec<(Arc<ReaderLink>, Reached)>,
}

impl<'a> Transaction<'a> {
    pub(crate) fn new(store: &'a Handle) -> Self {
        Self {
            store: if store.is_writable { Ok(store) } else { Err(Error::read_only(&store.root)) },
            messages: Vec::new(),
            conditions: Vec::new(),
            on_behalf_of: None,
            moves: Vec::new(),
            readers: Vec::new(),
        }
    }

    /// Adds a message.
    ///
    /// If at least one message has a [dedup id](Message::dedup_id), and all of the transaction's dedup ids have been
    /// stored before, the whole transaction counts as a duplicate: none of its messages is stored, its conditions are
    /// not checked, and the commit returns the receipts of the earlier transaction.
    pub fn append(mut self, message: Message<'a>) -> Self {
        self.messages.push(message);
        self
    }

    /// Adds messages.
    pub fn append_all(mut self, messages: impl IntoIterator<Item = Message<'a>>) -> Self {
        self.messages.extend(messages);
        self
    }

    /// Makes the commit fail with a conflict unless the newest message of `topic` with this key is at the log offset
    /// `offset`. Pass `None` to require that no message has the key. Dedup ids do not count as keys here, even if one
    /// equals `key`.
    pub fn if_newest(mut self, topic: &'a str, key: &'a str, offset: impl Into<Option<PhysicalOffset>>) -> Self {
        self.conditions.push(Condition::Newest { topic, key, expected: offset.into() });
        self
    }

    /// Expects that the next message of a queue gets this offset, which is 0 for a new queue.
    pub fn if_next_offset(mut self, topic: &'a str, queue_id: u32, next: impl Into<QueueOffset>) -> Self {
        self.conditions.push(Condition::NextOffset { topic, queue_id, expected: next.into() });
        self
    }

    /// Moves the positions of `group` past all messages that `reader` has returned or skipped so far.
    ///
    /// This is a compare-and-set: the commit is a [conflict](crate::Conflict::Position) unless the group still has the
    /// positions that this reader started from or last committed. So if several readers, or several attempts, process
    /// the same messages, only one of their transactions is stored. If the reader was not created from `group` and has
    /// not committed to it yet, the group must not be past the offsets at which the reader started.
    ///
    /// The group's position is compared in each queue that the reader has read since its last transaction. If the group
    /// was reset before this call, it is compared in all queues. If another reader has moved the group in some other
    /// queue, the conflict may be reported only after this reader has read from that queue.
    pub fn advance(mut self, group: &Group, reader: &Reader) -> Self {
        let wanted = group.advance_past(reader).map(|(wanted, link, reached)| {
            self.readers.push((link, reached));
            wanted
        });
        self.with_move(group, wanted)
    }

    /// Sets the offset that `group` reads next in one queue to `next`. The commit fails with a conflict if the group is
    /// already past `next`. It also fails if the group is exactly at `next`, and the transaction stores messages but
    /// changes no other position.
    pub fn advance_to(self, group: &Group, topic: &str, queue_id: u32, next: impl Into<QueueOffset>) -> Self {
        self.with_move(group, group.move_to(topic, Some(queue_id), ResetTo::Offset(next.into()), MoveRule::Onward))
    }

    /// Moves `group` over the messages at these offsets of one queue. It is a conflict unless the first of them is the
    /// one that the group reads next. Use it where workers that keep their own offsets take several messages at a time.
    pub fn advance_over(self, group: &Group, topic: &str, queue_id: u32, offsets: Range<QueueOffset>) -> Self {
        self.with_move(group, group.advance_over(topic, queue_id, offsets))
    }

    /// Declares that the transaction stores results for the consumer group `group`, although it does not change the
    /// group's positions. A [disk budget](crate::WhenFull::Refuse) that refuses appends when it is full reserves some
    /// space for transactions that advance a group. This call lets the transaction use that space too.
    pub fn on_behalf_of(self, group: &'a Group) -> Self {
        Self { on_behalf_of: Some(group.name()), ..self }
    }

    fn with_move(self, group: &Group, wanted: Result<Move>) -> Self {
        let mut this = self.in_store_of(group);
        this.store = this.store.and_then(|store| {
            this.moves.push(wanted?);
            Ok(store)
        });
        this
    }

    /// Makes the commit fail unless the transaction was begun on the store that `group` belongs to. It is for code that
    /// adds to a transaction that it was handed.
    pub fn in_store_of(mut self, group: &Group) -> Self {
        let foreign =
            || Error::new(ErrorKind::InvalidInput, "the transaction and the group belong to different stores");
        self.store = self.store.and_then(|own| group.handle().is_same_store(own).then_some(own).ok_or_else(foreign));
        self
    }

    /// Commits, and returns a receipt for each message. The transaction then survives the process being killed.
    ///
    /// # Errors
    /// [`Conflict`](ErrorKind::Conflict) if a condition does not hold, or [`Damaged`](ErrorKind::Damaged) if a key's
    /// newest message may be damaged. Otherwise as for [`Store::append_batch`](crate::Store::append_batch) and
    /// [`Group::commit_offset_later`]. Nothing has changed then.
    pub fn commit(self) -> Result<Vec<Receipt>> {
        self.commit_with(Durability::Later)
    }

    /// Commits, and returns once the transaction survives a power cut. Commits that wait at the same time share one
    /// sync.
    ///
    /// # Errors
    /// As for [`commit`](Self::commit) and [`Store::sync`](crate::Store::sync). If the sync fails, the transaction may
    /// or may not be kept.
    pub fn commit_durable(self) -> Result<Vec<Receipt>> {
        self.commit_with(Durability::Now)
    }

    /// Commits during this call, and returns a future that resolves once the transaction would survive a power cut, as
    /// [`Store::append_durable_async`](crate::Store::append_durable_async) does. A reader that was passed to
    /// [`advance`](Self::advance) can be used in further transactions before the future resolves. If the future is
    /// dropped unfinished, that reader's next `advance` causes a conflict.
    ///
    /// # Errors
    /// As for [`commit_durable`](Self::commit_durable).
    pub fn commit_durable_async(self) -> impl Future<Output = Result<Vec<Receipt>>> + Send + use<> {
        let started = self.store.clone().and_then(|store| store.start(Change::Write(&self.as_write())));
        // Record the new positions as awaiting their outcome even if the commit has already failed, because the caller
        // sees the error only when it polls the future. Otherwise the reader's next transaction could move the group
        // past messages whose results were never stored.
        let readers = InFlight(self.readers);
        for (link, reached) in &readers.0 {
            link.note_in_flight(reached);
        }
        async move { readers.finish(started?.await.map(Receipts::into_vec)) }
    }

    fn commit_with(self, durability: Durability) -> Result<Vec<Receipt>> {
        let outcome = self.store.clone().and_then(|store| store.apply(Change::Write(&self.as_write()), durability));
        InFlight(self.readers).finish(outcome.map(|outcome| outcome.receipts.into_vec()))
    }

    fn as_write(&self) -> Write<'_> {
        let Self { messages, conditions, moves, on_behalf_of, .. } = self;
        Write { conditions, moves, on_behalf_of: *on_behalf_of, ..Write::of(WriteKind::Transaction, messages) }
    }
}

/// The readers that were passed to `Transaction::advance`, with their new positions, while the caller does not know yet
/// whether the commit has succeeded.
///
/// A reader remembers the new positions as committed only once the caller is told of the success. After an error, or if
/// the caller drops the future, the transaction may have been stored all the same. The reader then still expects the
/// old positions, so its next `advance` conflicts instead of storing the same messages twice.
struct InFlight(Vec<(Arc<ReaderLink>, Reached)>);

impl InFlight {
    fn finish(mut self, outcome: Result<Vec<Receipt>>) -> Result<Vec<Receipt>> {
        if outcome.is_ok() {
            for (link, reached) in self.0.drain(..) {
                link.note_transaction(&reached);
            }
        }
        outcome
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        for (link, _) in &self.0 {
            link.note_failure();
        }
    }
}
