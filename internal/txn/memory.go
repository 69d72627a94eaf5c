package txn

import (
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/record"
)

const (
	memorySets    = 512
	setSize       = 8
	maxRecordSize = 4 << 10
	maxEnded      = 4096
)

// Memory is what a Client keeps about the Leases that it met last. Forgetting one costs a read, or a longer
// wait for a dead holder, and never safety.
//
// It is a fixed table of small sets, because a map whose keys keep changing grows though its length does not.
type Memory struct {
	seed maphash.Seed

	mu      sync.Mutex
	sets    [memorySets][]memo // each with the most recent first
	orphans []string           // the Locks' holders that Orphan was told of, oldest first
}

type memo struct {
	key  types.NamespacedName
	seen record.Sighting
	own  *record.Record // set if the last that was seen is the reply to a write
}

// NewMemory returns an empty Memory.
func NewMemory() *Memory { return &Memory{seed: maphash.MakeSeed()} }

// Orphan says that a Lock's holder has ended for good, though it may still be on its Lease. This Client need
// not wait for that hold to expire.
func (m *Memory) Orphan(holder string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(m.orphans) == maxEnded {
		m.orphans = slices.Delete(m.orphans, 0, maxEnded/2)
	}
	m.orphans = append(m.orphans, holder)
}

func (m *Memory) ended(h record.Holding) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return h.Kind != record.Claim && slices.Contains(m.orphans, h.Holder)
}

// note records that r has just been seen.
func (m *Memory) note(r record.Record, from Source) View {
	now := memo{key: r.Key, seen: record.Sight(r, time.Now())}
	if from == Written && r.Size() <= maxRecordSize {
		now.own = &r
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	set, i := m.findLocked(r.Key)
	kept := now
	if i >= 0 {
		last := (*set)[i]
		now.seen = now.seen.After(last.seen)
		if kept = now; last.own != nil {
			if newer, known := last.own.Follows(r); newer && known && last.own.UID == r.UID {
				kept = last // This is a late reply.
			}
		}
		*set = slices.Delete(*set, i, i+1)
	}
	if r.Exists {
		*set = slices.Insert((*set)[:min(len(*set), setSize-1)], 0, kept)
	}
	return View{Reading: record.Reading{Record: r, Seen: now.seen}, Source: from}
}

func (m *Memory) recall(key types.NamespacedName) View {
	m.mu.Lock()
	defer m.mu.Unlock()
	if set, i := m.findLocked(key); i >= 0 && (*set)[i].own != nil {
		return View{Reading: record.Reading{Record: *(*set)[i].own, Seen: (*set)[i].seen}, Source: Remembered}
	}
	return View{}
}

// findLocked returns key's set, and its index there or -1.
func (m *Memory) findLocked(key types.NamespacedName) (*[]memo, int) {
	set := &m.sets[maphash.Comparable(m.seed, key)%memorySets]
	return set, slices.IndexFunc(*set, func(s memo) bool { return s.key == key })
}
