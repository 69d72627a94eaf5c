package hold

import (
	"slices"
	"sync"
	"time"
)

// Health keeps a Client's holds that are lost and not yet released. Its zero value is ready to use.
type Health struct {
	mu  sync.Mutex
	due map[*Hold]time.Time // when each should have been released by
}

func (hl *Health) lost(h *Hold) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	if h.hasEnded() {
		return // It was found lost by its last Release, or just before.
	}
	if hl.due == nil {
		hl.due = map[*Hold]time.Time{}
	}
	hl.due[h] = time.Now().Add(h.Stored().TTL)
}

func (hl *Health) released(h *Hold) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	delete(hl.due, h)
}

// Stuck returns the keys of the holds that were lost more than a TTL ago.
func (hl *Health) Stuck() (keys []string) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	for h, due := range hl.due {
		if time.Now().After(due) {
			keys = append(keys, h.Observer.Key.String())
		}
	}
	slices.Sort(keys)
	return keys
}
