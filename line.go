package leaselock

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
	"k8s.io/apimachinery/pkg/types"
)

// A line orders one Client's goroutines that want one key. Only the one at the front talks to the server,
// and it stays there until it has released, even if its hold was lost.
type line struct {
	front   *semaphore.Weighted       // first come, first served
	blocker atomic.Pointer[HeldError] // who holds the Lease, as the front last knew
	members int                       // guarded by lines.mu
}

// lines has a line for each key in use, and no others.
type lines struct {
	mu    sync.Mutex
	byKey map[types.NamespacedName]*line
}

// join adds a member to key's line, which it must leave.
func (ls *lines) join(key types.NamespacedName) *line {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l := ls.byKey[key]
	if l == nil {
		if ls.byKey == nil {
			ls.byKey = map[types.NamespacedName]*line{}
		}
		l = &line{front: semaphore.NewWeighted(1)}
		ls.byKey[key] = l
	}
	l.members++
	return l
}

func (ls *lines) leave(key types.NamespacedName) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	l := ls.byKey[key]
	if l.members--; l.members == 0 {
		delete(ls.byKey, key)
	}
	if len(ls.byKey) == 0 {
		ls.byKey = nil // A map never shrinks.
	}
}

// crowded reports whether key's line has anyone besides its front.
func (ls *lines) crowded(key types.NamespacedName) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.byKey[key].members > 1
}

// pass takes gate, which another goroutine of this Client may hold. If it fails, it blames ln's blocker.
func (l *Lock) pass(ctx context.Context, gate *semaphore.Weighted, ln *line, wait bool) error {
	if ctx.Err() != nil {
		return interrupted(ctx, nil)
	}
	if gate.TryAcquire(1) || wait && gate.Acquire(ctx, 1) == nil {
		return nil
	}
	held := heldBy(l.t.key, l.t.identity, 0)
	if blocker := ln.blocker.Load(); blocker != nil {
		*held = *blocker
	}
	if wait {
		return interrupted(ctx, held)
	}
	return held
}
