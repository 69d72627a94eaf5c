package leaselock

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"
)

// Healthz is a healthz.Checker for a liveness probe. It fails while a lost hold has gone unreleased for more
// than its TTL. The code inside that hold is stuck, and keeps the Client's other goroutines out until the
// process restarts. Healthz makes no request, so an outage of the API server alone does not fail it.
func (c *Client) Healthz(*http.Request) error {
	if stuck := c.health.stuck(); len(stuck) > 0 {
		return fmt.Errorf("leaselock: lost more than a TTL ago, and still not released: %s", strings.Join(stuck, ", "))
	}
	return nil
}

// health keeps the holds that are lost and not yet released.
type health struct {
	mu  sync.Mutex
	due map[*hold]time.Time // when each should have been released by
}

func (hl *health) lost(h *hold, ttl time.Duration) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	if h.Depth() == 0 {
		return // It was found lost by its last Release, or just before.
	}
	if hl.due == nil {
		hl.due = map[*hold]time.Time{}
	}
	hl.due[h] = time.Now().Add(ttl)
}

func (hl *health) released(h *hold) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	delete(hl.due, h)
}

func (hl *health) stuck() (keys []string) {
	hl.mu.Lock()
	defer hl.mu.Unlock()
	for h, due := range hl.due {
		if time.Now().After(due) {
			keys = append(keys, h.observer.Key.String())
		}
	}
	slices.Sort(keys)
	return keys
}
