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
	awake    []int       // the slots whose turns the feed shows; nil for all
	replayed bool        // the feed began with the waiter's own join
	overdue  bool        // that has not arrived in time
	hiddenAt *record.Version
}

// await returns when it is worth deciding again, with the View to decide on.
func (l *listener) await(ctx context.Context, v txn.View, w queue.Waiter, step queue.Step) (txn.View, error) {
	changes := l.listen(ctx, v, w, step)
	hidden := l.awake != nil && v.HiddenFrom(l.awake...)
	turn, read := time.NewTimer(step.Wake), time.NewTimer(record.Forever)
	defer turn.Stop()
	defer read.Stop()
	for began := time.Now(); ; {
		watch := l.state(hidden)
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
			if version := v.Version(); hidden {
				l.hiddenAt = &version
			}
			return v.Stale(), nil
		case change := <-changes:
			switch {
			case change.Panic != nil:
				return v, change.Panic
			case change.Hidden:
				hidden, began = true, time.Now()
				continue
			case change.Lease == nil:
				return v.Stale(), nil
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

// listen opens the watch that the waiter needs now, and returns its news.
func (l *listener) listen(ctx context.Context, v txn.View, w queue.Waiter, step queue.Step) <-chan store.Change {
	// A selective watch is for a Lease that keeps changing hands. If it stands still while it is hidden,
	// its holder is slow or dead, or is a version that does not clear the label.
	stuck := l.hiddenAt != nil && *l.hiddenAt == v.Version() && v.HiddenFrom(l.awake...)
	widen := l.awake != nil && (stuck || l.awake[0] != w.Slot)
	if l.hiddenAt = nil; step.Outside || widen {
		l.stop()
	}
	if step.Outside {
		return nil
	}
	if l.feed == nil {
		var selector string
		l.replayed = v.Source == txn.Written && !v.Fake()
		if l.awake = w.Awake(step); widen || !l.replayed {
			l.awake = nil
		}
		if l.awake != nil {
			selector = record.TurnSelector(l.awake...)
		}
		l.feed = l.lease.Store.Follow(ctx, v.Record, selector, l.replayed)
	}
	return l.feed.Changes()
}

func (l *listener) state(hidden bool) queue.Watch {
	switch {
	case l.feed == nil || l.feed.Broken() || l.overdue && !l.feed.Heard():
		return queue.Broken
	case hidden:
		return queue.Hidden
	case l.replayed && !l.feed.Heard():
		return queue.Unproven
	}
	return queue.Working
}

func (l *listener) stop() {
	if l.feed != nil {
		l.feed.Stop()
	}
	l.feed, l.awake, l.overdue = nil, nil, false
}
