package acquire

import (
	"context"

	"github.com/leaselock/leaselock/internal/queue"
	"github.com/leaselock/leaselock/internal/record"
	"github.com/leaselock/leaselock/internal/txn"
)

// Try gets a Grant if it can without waiting. The caller must Exit the Place that it returns. With inTurn
// it overtakes nobody, in this process or any other.
func (ls *Lines) Try(ctx context.Context, req Request, inTurn bool) (*Place, Grant, error) {
	if ctx.Err() != nil {
		return nil, Grant{}, txn.Interrupted(ctx, nil)
	}
	p, free := &Place{lines: ls, req: req}, false
	p.with(func(l *line) {
		alone := l.front == nil && l.waiting.Len() == 0
		if req.Hold.Limit != record.Exclusive && !inTurn {
			// Shares need not take turns at the front: the server sorts out who gets the permits.
			free = l.admits(p) && (l.front == nil || l.front.req.Hold.Limit != record.Exclusive)
		} else if free = alone && l.admits(p); free {
			l.front = p
		}
	})
	if !free {
		return nil, Grant{}, req.Refuse(p.Blocker())
	}
	g, err := p.try(ctx, func(r record.Reading) (queue.Step, error) { return queue.Try(r, req.Hold, inTurn) })
	return p, g, err
}

// Replace gets a Grant in one write, in the place of the hold that p has. Nobody may be using that hold.
// If it fails, p is still inside, and its hold may still be on the Lease.
func (p *Place) Replace(ctx context.Context, req Request) (*Place, Grant, error) {
	heir := &Place{lines: p.lines, req: req}
	c := newContender(ctx, heir)
	g, err := c.try(ctx, func(r record.Reading) (queue.Step, error) {
		if kept, ok := r.Find(p.req.Hold); ok {
			return queue.TakeTurn(r.Ending(kept), req.Hold)
		}
		return queue.Try(r, req.Hold, true)
	})
	if err != nil {
		c.withdraw(ctx)
		return nil, Grant{}, err
	}
	p.with(func(l *line) {
		p.leaveLocked(l)
		l.letIn(heir, g)
	})
	return heir, g, nil
}

func (p *Place) try(ctx context.Context, decide func(record.Reading) (queue.Step, error)) (Grant, error) {
	c := newContender(ctx, p)
	g, err := c.try(ctx, decide)
	if err == nil && p.enter(g) {
		return g, nil
	}
	if err == nil {
		err = p.req.Refuse(p.Blocker())
	}
	c.withdraw(ctx)
	p.Leave()
	return Grant{}, err
}
