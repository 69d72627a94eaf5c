package leaselock

import (
	"context"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"

	"github.com/leaselock/leaselock/internal/testhook"
)

// Token returns the fencing token of the hold that ctx entered last, and false if it entered none. Each
// acquisition of a key has a higher token than all before it, and re-entry keeps the token. Where locks are
// nested, use [Lock.Token], which says whose token it is.
//
// A paused process can act after its hold has ended. To be safe from that, send the token with each read
// and write, and have the resource refuse any token below the highest that it has seen.
func Token(ctx context.Context) (int64, bool) {
	if h, ok := ctx.Value(testhook.LastHold{}).(testhook.Hold); ok {
		return h.Token(), true
	}
	return 0, false
}

// Depth returns the count of the hold that ctx entered last: how many of its Acquires are not yet released.
// It is zero if ctx entered none.
func Depth(ctx context.Context) int {
	if h, ok := ctx.Value(testhook.LastHold{}).(testhook.Hold); ok {
		return h.Depth()
	}
	return 0
}

// Abandoned returns whose hold had expired when the hold that ctx entered last took over from it. That holder
// may have left its work half done. It is false after a clean release. After [All] it looks at each Lock.
//
// Only the first successor is told, so one that fails to repair the work should record that itself.
func Abandoned(ctx context.Context) (holder string, ok bool) {
	c := holdsIn(ctx)
	if c == nil {
		return "", false
	}
	for _, e := range c.entries[len(c.entries)-c.latest:] {
		if e.hold.abandoned != "" {
			return e.hold.abandoned, true
		}
	}
	return "", false
}

// holdID names a Lease as one Client knows it.
type holdID struct {
	client *Client
	key    types.NamespacedName
}

type entry struct {
	id   holdID
	hold *hold
}

// A heldContext carries holds, and ends when any of them does or its parent does.
//
// It takes its values from its parent and its end from a link, which all contexts with the same parent's end
// share. That keeps a hold's memory flat however often it is re-entered.
type heldContext struct {
	context.Context //nolint:containedctx // It is the parent.
	link            *link
	entries         []entry // in the order of their last entry
	latest          int     // how many of those the last Acquire entered
}

type heldContextKey struct{}

func holdsIn(ctx context.Context) *heldContext {
	c, _ := ctx.Value(heldContextKey{}).(*heldContext)
	return c
}

func (c *heldContext) Done() <-chan struct{} { return c.link.ctx.Done() }

func (c *heldContext) Err() error { return c.link.ctx.Err() }

// Value implements context.Context, whose signature it must have.
func (c *heldContext) Value(key any) any {
	switch key.(type) {
	case heldContextKey:
		return c
	case testhook.LastHold:
		return c.entries[len(c.entries)-1].hold
	case *int:
		// This is how package context finds the context that can cancel this one, and its cause. That
		// context answers with itself.
		if value := c.link.ctx.Value(key); value == c.link.ctx {
			return value
		}
	}
	return c.Context.Value(key)
}

func (c *heldContext) find(id holdID) *hold {
	for _, e := range c.all() {
		if e.id == id {
			return e.hold
		}
	}
	return nil
}

func (c *heldContext) all() []entry {
	if c == nil {
		return nil
	}
	return c.entries
}

// heldKeys returns the keys of the holds in ctx that are not yet released.
func heldKeys(ctx context.Context) []string {
	keys := []string{}
	for _, e := range holdsIn(ctx).all() {
		if e.hold.Depth() > 0 {
			keys = append(keys, e.id.key.String())
		}
	}
	return keys
}

// attach returns a context that carries h under id, and ends when ctx or h does. latest is how many holds
// this Acquire has entered, with h.
func attach(ctx context.Context, id holdID, h *hold, latest int) context.Context {
	outer := holdsIn(ctx)
	c := &heldContext{Context: ctx, latest: latest}
	c.entries = append(slices.DeleteFunc(slices.Clone(outer.all()), func(e entry) bool { return e.id == id }), entry{id, h})
	if direct, ok := ctx.(*heldContext); ok {
		c.Context = direct.Context
	}
	// That ctx carries h does not show that it ends with h: it may have passed through context.WithoutCancel.
	var parent *link
	if outer != nil && outer.Done() == ctx.Done() {
		parent = outer.link
	}
	if c.link = parent; !parent.endsWith(&h.contexts) {
		c.link = h.contexts.link(ctx, parent)
	}
	return c
}

// A link is a context that ends with its parent, or with a hold.
type link struct {
	ctx    context.Context //nolint:containedctx // It is the link.
	cancel context.CancelCauseFunc
	owner  *links
	parent *link // nil unless its parent is a link too
}

func (l *link) endsWith(owner *links) bool {
	return l != nil && (l.owner == owner || l.parent.endsWith(owner))
}

// links is the contexts that end with one hold. They are ended directly, since context.AfterFunc would do it
// too late, on another goroutine.
type links struct {
	mu       sync.Mutex
	byParent map[<-chan struct{}]*link
	sweepAt  int   // the size at which links that have ended are dropped
	cause    error // set once the hold has ended
}

func (ls *links) link(ctx context.Context, parent *link) *link {
	done, fresh := ctx.Done(), &link{owner: ls, parent: parent}
	fresh.ctx, fresh.cancel = context.WithCancelCause(ctx)
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.cause != nil {
		fresh.cancel(ls.cause)
		return fresh
	}
	// Contexts that were cancelled before their first use all have the same Done channel, whatever the cause.
	if fresh.ctx.Err() != nil {
		return fresh
	}
	if known := ls.byParent[done]; known != nil {
		fresh.cancel(nil)
		return known
	}
	if len(ls.byParent) >= ls.sweepAt {
		live := map[<-chan struct{}]*link{}
		maps.Copy(live, ls.byParent)
		maps.DeleteFunc(live, func(_ <-chan struct{}, l *link) bool { return l.ctx.Err() != nil })
		ls.byParent, ls.sweepAt = live, 2*len(live)+8
	}
	ls.byParent[done] = fresh
	return fresh
}

// end ends every link, now and from now on. Only its first call has any effect.
func (ls *links) end(cause error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.cause != nil {
		return
	}
	for _, l := range ls.byParent {
		l.cancel(cause)
	}
	ls.cause, ls.byParent = cause, nil
}
