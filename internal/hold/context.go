package hold

import (
	"context"
	"slices"

	"github.com/leaselock/leaselock/internal/acquire"
	"github.com/leaselock/leaselock/internal/testhook"
)

// Counted is a Hold with its count of re-entries.
type Counted interface {
	testhook.Hold
	Base() *Hold
}

// An Entry is a hold that a context carries.
type Entry struct {
	ID   acquire.ID
	Hold Counted
}

// A heldContext carries holds, and ends when any of them does or its parent does.
//
// It takes its values from its parent and its end from a link, which all contexts with the same parent's end
// share. That keeps a hold's memory flat however often it is re-entered.
type heldContext struct {
	context.Context //nolint:containedctx // It is the parent.
	link            *link
	entries         []Entry // in the order of their last entry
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
		return c.entries[len(c.entries)-1].Hold
	case *int:
		// This is how package context finds the context that can cancel this one, and its cause. That
		// context answers with itself.
		if value := c.link.ctx.Value(key); value == c.link.ctx {
			return value
		}
	}
	return c.Context.Value(key)
}

// Find returns the hold that ctx carries on a Lease, or nil.
func Find(ctx context.Context, id acquire.ID) Counted {
	for _, e := range In(ctx) {
		if e.ID == id {
			return e.Hold
		}
	}
	return nil
}

// In returns the holds that ctx carries, released or not.
func In(ctx context.Context) []Entry { return holdsIn(ctx).all() }

// Abandoned returns a dead holder that one of the holds of ctx's last Acquire took over from, or "".
func Abandoned(ctx context.Context) string {
	c := holdsIn(ctx)
	if c == nil {
		return ""
	}
	for _, e := range c.entries[len(c.entries)-c.latest:] {
		if holder := e.Hold.Base().abandoned; holder != "" {
			return holder
		}
	}
	return ""
}

func (c *heldContext) all() []Entry {
	if c == nil {
		return nil
	}
	return c.entries
}

// Keys returns the keys of the holds in ctx that are not yet released.
func Keys(ctx context.Context) []string {
	keys := []string{}
	for _, e := range In(ctx) {
		if e.Hold.Depth() > 0 {
			keys = append(keys, e.ID.Key.String())
		}
	}
	return keys
}

// Attach returns a context that carries h under id, and ends when ctx or h does. latest is how many holds
// this Acquire has entered, with h.
func Attach(ctx context.Context, id acquire.ID, h Counted, latest int) context.Context {
	outer := holdsIn(ctx)
	c := &heldContext{Context: ctx, latest: latest}
	c.entries = slices.DeleteFunc(slices.Clone(outer.all()), func(e Entry) bool { return e.ID == id })
	c.entries = append(c.entries, Entry{id, h})
	if direct, ok := ctx.(*heldContext); ok {
		c.Context = direct.Context
	}
	// That ctx carries h does not show that it ends with h: it may have passed through context.WithoutCancel.
	var parent *link
	if outer != nil && outer.Done() == ctx.Done() {
		parent = outer.link
	}
	c.link = parent
	if !parent.endsWith(&h.Base().contexts) {
		c.link = h.Base().contexts.link(ctx, parent)
	}
	return c
}
