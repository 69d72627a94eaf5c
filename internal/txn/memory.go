package txn

import (
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	maxKeys       = 4096
	maxRecordSize = 4 << 10
)

// Memory is what a Client keeps about the Leases that it met last. Forgetting one costs a read, or a longer
// wait for a dead holder, and never safety.
type Memory struct {
	mu      sync.Mutex // makes note atomic
	leases  *lru.Cache // a memo for each key
	orphans *lru.Cache // the Locks' holders that Orphan was told of
}

type memo struct {
	seen record.Sighting
	own  *record.Record // set if the last that was seen is the reply to a write
}

// NewMemory returns an empty Memory.
func NewMemory() *Memory { return &Memory{leases: lru.New(maxKeys), orphans: lru.New(maxKeys)} }

// Orphan says that a Lock's holder has ended for good, though it may still be on its Lease. This Client need
// not wait for that hold to expire.
func (m *Memory) Orphan(holder string) { m.orphans.Add(holder, true) }

func (m *Memory) ended(h record.Holding) bool {
	_, orphaned := m.orphans.Get(h.Holder)
	return orphaned && h.Kind != record.Claim
}

// note records that r has just been seen.
func (m *Memory) note(r record.Record, from Source) View {
	m.mu.Lock()
	defer m.mu.Unlock()
	last := m.find(r.Key)
	now := memo{seen: record.Sight(r, time.Now()).After(last.seen)}
	if from == Written && r.Size() <= maxRecordSize {
		now.own = &r
	}
	switch {
	case !r.Exists:
		m.leases.Remove(r.Key)
	case !last.follows(r): // Otherwise r is a late reply.
		m.leases.Add(r.Key, now)
	}
	return View{Reading: record.Reading{Record: r, Seen: now.seen}, Source: from}
}

func (last memo) follows(r record.Record) bool {
	if last.own == nil {
		return false
	}
	newer, known := last.own.Follows(r)
	return newer && known && last.own.UID == r.UID
}

func (m *Memory) recall(key types.NamespacedName) View {
	if last := m.find(key); last.own != nil {
		return View{Reading: record.Reading{Record: *last.own, Seen: last.seen}, Source: Remembered}
	}
	return View{}
}

func (m *Memory) find(key types.NamespacedName) memo {
	value, _ := m.leases.Get(key)
	last, _ := value.(memo)
	return last
}
