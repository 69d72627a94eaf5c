package acquire

import (
	"context"
	"time"

	"github.com/leaselock/leaselock/internal/chance"
	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/store"
	"github.com/leaselock/leaselock/internal/txn"
)

// A listener sleeps between a waiter's decisions, and watches or polls for news.
type listener struct {
	lease  txn.Lease
	chance chance.Source

	feed     *store.Feed // nil while it does not watch
	replayed bool        // the feed began with the waiter's own join
	overdue  bool        // that has not arrived in time
}

// await returns when it is worth deciding again, with the View to decide on.
func (l *listener) await(ctx context.Context, v txn.View, w queue.Waiter, step queue.Step) (txn.View, error) {
	changes := l.listen(ctx, v, step)
	turn, read := time.NewTimer(step.Wake), time.NewTimer(record.Forever)
	defer turn.Stop()
	defer read.Stop()
	for began := time.Now(); ; {
		watch := l.state()
		read.Reset(l.chance.Jitter(w.ReadInterval(v.Reading, step, watch)) - time.Since(began))
		select {
		case <-ctx.Done():
			return v, nil
		case <-turn.C:
			if step.Outside {
				return v.Stale(), nil // It has had no news, and a crowd's failed writes cost more than its reads.
			}
			return v, nil
		case <-read.C:
			if watch == queue.Unproven && l.feed.Heard() {
				continue
			}
			l.overdue = l.overdue || watch == queue.Unproven
			return v.Stale(), nil
		case change := <-changes:
			if change.Lease == nil {
				return v.Stale(), change.Panic
			}
			r := record.Parse(change.Lease)
			follows, known := r.Follows(v.Record)
			if !known {
				return v.Stale(), nil
			}
			if follows { // Otherwise a read or a reply has overtaken this event.
				return l.lease.Observe(r, v), nil
			}
		}
	}
}

// listen returns the news of the Lease. A waiter outside the queue has none, and does not watch.
func (l *listener) listen(ctx context.Context, v txn.View, step queue.Step) <-chan store.Change {
	if step.Outside {
		l.stop()
		return nil
	}
	if l.feed == nil {
		l.replayed = v.Source == txn.Written && !v.Fake()
		l.feed = l.lease.Store.Follow(ctx, v.Record, l.replayed)
	}
	return l.feed.Changes()
}

func (l *listener) state() queue.Watch {
	switch {
	case l.feed == nil || l.feed.Broken() || l.overdue && !l.feed.Heard():
		return queue.Broken
	case l.replayed && !l.feed.Heard():
		return queue.Unproven
	}
	return queue.Working
}

func (l *listener) stop() {
	if l.feed != nil {
		l.feed.Stop()
	}
	l.feed, l.overdue = nil, false
}
