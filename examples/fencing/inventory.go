package main

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
)

var errFenced = errors.New("a later holder has used this pool")

// memoryInventory is an inventory that, like many real ones, assigns whatever address it is told to.
type memoryInventory struct {
	mu      sync.Mutex
	highest map[string]int64             // by pool
	owned   map[string]map[string]string // by pool, then owner
}

func newInventory() *memoryInventory {
	return &memoryInventory{highest: map[string]int64{}, owned: map[string]map[string]string{}}
}

// fenced runs access unless token is stale. Reads are fenced too, or an old holder's write could land
// between a new holder's read and its write.
func (m *memoryInventory) fenced(token int64, pool string, access func(owned map[string]string)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if token < m.highest[pool] {
		return errFenced
	}
	if m.highest[pool] = token; m.owned[pool] == nil {
		m.owned[pool] = map[string]string{}
	}
	access(m.owned[pool])
	return nil
}

func (m *memoryInventory) Choose(_ context.Context, token int64, pool, owner string) (address string, err error) {
	err = m.fenced(token, pool, func(owned map[string]string) {
		taken := slices.Collect(maps.Values(owned))
		address = owned[owner]
		for next := netip.MustParseAddr("10.0.0.1"); address == ""; next = next.Next() {
			if !slices.Contains(taken, next.String()) {
				address = next.String()
			}
		}
	})
	return address, err
}

func (m *memoryInventory) Assign(_ context.Context, token int64, pool, owner, address string) error {
	return m.fenced(token, pool, func(owned map[string]string) { owned[owner] = address })
}
