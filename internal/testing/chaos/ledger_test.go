//go:build unix && deep

package chaos_test

import (
	"maps"
	"slices"
	"sync"
	"testing"
	"time"
)

// thaw is how long a resumed process may take to notice that its hold has ended.
const thaw = time.Second

type span struct{ from, to time.Time }

// life is what was done to one process.
type life struct {
	freezes []span
	died    time.Time
	format  int // of the release that it runs; zero for the present version
}

type hold struct {
	access
	key                   string
	by                    *life
	began, ended, reentry time.Time
}

// ledger collects the events of all workers.
type ledger struct {
	mu     sync.Mutex
	holds  map[int64]*hold // by token
	acks   []access
	losses int
	reused []int64
	torn   []access
}

func (l *ledger) add(by *life, e event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch e.Kind {
	case began:
		if l.holds[e.Token] != nil {
			l.reused = append(l.reused, e.Token)
		}
		l.holds[e.Token] = &hold{access: e.access, key: e.Key, by: by, began: e.At}
	case lost:
		l.losses++
		fallthrough
	case ended:
		l.holds[e.Token].ended = e.At
	case reentered:
		l.holds[e.Token].reentry = e.At
	case tornRead:
		l.torn = append(l.torn, e.access)
	case acked:
		l.acks = append(l.acks, e.access)
	}
}

func (l *ledger) acked() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.acks)
}

// checkWrites runs once all workers have ended.
func (l *ledger) checkWrites(t *testing.T, c *counter) {
	t.Helper()
	for i, write := range c.accepted {
		if write.Value != int64(i)+1 {
			t.Fatalf("write %d, with token %d, rests on a stale read: it stored %d", i+1, write.Token, write.Value)
		}
	}
	for _, ack := range l.acks {
		if ack.Value > int64(len(c.accepted)) || c.accepted[ack.Value-1] != ack {
			t.Errorf("the acknowledged write %+v is lost", ack)
		}
	}
	if len(l.torn) > 0 {
		t.Errorf("the counter changed between the two reads of %+v", l.torn)
	}
	if len(l.reused) > 0 {
		t.Errorf("tokens were given twice: %v", l.reused)
	}
}

// checkHolds returns the number of holds that overlapped a later one which they exclude. A freeze must explain
// each. No semaphore can pass its limit without two shares in one slot.
func (l *ledger) checkHolds(t *testing.T) (overlaps int) {
	t.Helper()
	type seat struct {
		key  string
		slot int
	}
	const writer, anyone = -1, -2
	first := map[seat]time.Time{} // the first beginning of a hold with a higher token
	for _, token := range slices.Backward(slices.Sorted(maps.Keys(l.holds))) {
		h := l.holds[token]
		if h.ended.IsZero() {
			h.ended = h.by.died
		}
		if h.key == permitsKey && h.Slot >= permits {
			t.Errorf("the permit with token %d has slot %d", token, h.Slot)
		}
		own, next := writer, first[seat{h.key, anyone}]
		if h.Share {
			own, next = h.Slot, earlier(first[seat{h.key, writer}], first[seat{h.key, h.Slot}])
		}
		if !next.IsZero() && h.ended.After(next) {
			overlaps++
			if !slices.ContainsFunc(h.by.freezes,
				func(f span) bool { return f.from.Before(next) && h.ended.Before(f.to.Add(thaw)) }) {
				t.Errorf("the hold with token %d lasted %v into a later one, and was not frozen",
					token, h.ended.Sub(next))
			}
		}
		if !next.IsZero() && h.reentry.After(next) {
			t.Errorf("the hold with token %d was re-entered after a later one began", token)
		}
		for _, s := range []seat{{h.key, own}, {h.key, anyone}} {
			first[s] = earlier(first[s], h.began)
		}
	}
	return overlaps
}

// earlier ignores a zero time.
func earlier(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

// count returns how many holds match.
func (l *ledger) count(match func(*hold) bool) (n int) {
	for _, h := range l.holds {
		if match(h) {
			n++
		}
	}
	return n
}
