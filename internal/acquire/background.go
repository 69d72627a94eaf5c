package acquire

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/leaselock/leaselock/internal/session"
	"github.com/leaselock/leaselock/internal/txn"
)

// Background runs work, such as a release, on a goroutine of its own, and waits for it for this long at most.
// Flush waits for the rest, and returns its error.
func (ls *Lines) Background(patience time.Duration, work func() error) {
	ls.mu.Lock()
	done := ls.startLocked(work)
	ls.mu.Unlock()
	if patience > 0 {
		select {
		case <-done:
		case <-time.After(patience):
		}
	}
}

func (ls *Lines) startLocked(work func() error) (done chan struct{}) {
	done = make(chan struct{})
	ls.working++
	go func() {
		defer close(done)
		ls.finished(work())
	}()
	return done
}

// later runs work in the background after d.
func (ls *Lines) later(d time.Duration, work func() error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.working++
	time.AfterFunc(d, func() { ls.finished(work()) })
}

func (ls *Lines) finished(err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.working--
	if err != nil && !errors.Is(err, session.ErrTaken) { // Then there was nothing left to free.
		for _, f := range ls.flushes {
			f.err = errors.Join(f.err, err)
		}
	}
	ls.tellFlushesLocked()
}

// A flush is one call of Flush.
type flush struct {
	changed chan struct{}
	err     error
}

func (ls *Lines) tellFlushesLocked() {
	for _, f := range ls.flushes {
		select {
		case f.changed <- struct{}{}:
		default:
		}
	}
}

// Flush ends each Tenure that nobody is inside, and has the other batches end with their present holds. Then it
// waits for all work in the background, and for the places of stopped controllers to be withdrawn.
func (ls *Lines) Flush(ctx context.Context) error {
	f := &flush{changed: make(chan struct{}, 1)}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.flushes = append(ls.flushes, f)
	defer func() { ls.flushes = slices.DeleteFunc(ls.flushes, func(other *flush) bool { return other == f }) }()

	for _, l := range ls.byKey {
		for _, t := range l.inside {
			t.batchEnds = time.Time{}
			t.passOnLocked(ctx)
		}
	}
	for ls.working > 0 || ls.stoppingLocked() {
		if ctx.Err() != nil {
			return errors.Join(txn.Interrupted(ctx, nil), f.err)
		}
		ls.mu.Unlock()
		select {
		case <-f.changed:
		case <-ctx.Done():
		}
		ls.mu.Lock()
	}
	return f.err
}

// stoppingLocked reports whether any place or turn is left whose caller has given up.
func (ls *Lines) stoppingLocked() bool {
	for _, l := range ls.byKey {
		if l.front != nil && l.front.caller.Err() != nil {
			return true
		}
		for e := l.waiting.Front(); e != nil; e = e.Next() {
			if e.Value.(*Place).caller.Err() != nil {
				return true
			}
		}
		if slices.ContainsFunc(l.inside, func(t *Tenure) bool { return t.state == offered && t.caller.Err() != nil }) {
			return true
		}
	}
	return false
}
